"""Weights and optimizer state in Megatron's distributed checkpoint format, loadable on any layout.

A rank turns what it holds into the pieces of `megatron_ext.distcp`, and writes or reads just those, so nothing is ever
gathered. `writer` and `reader` are the two ways in.

Only tensors are read back. Counters travel in the manifest, and hyperparameters always come from the running script.
"""
