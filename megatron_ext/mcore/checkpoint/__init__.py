"""Weights and optimizer state in Megatron's distributed checkpoint format, loadable on any layout.

Only tensors are read back. Counters travel in the manifest, and hyperparameters always come from the running script.
"""
