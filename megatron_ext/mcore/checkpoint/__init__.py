"""Weights and optimizer state in Megatron's distributed checkpoint format."""
