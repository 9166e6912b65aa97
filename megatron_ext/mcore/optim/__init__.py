"""Megatron's optimizers and its learning-rate scheduler."""
