"""Megatron's own sample order, and our datasets in Megatron's contract."""
