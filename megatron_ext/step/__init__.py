"""From gradients to an update. These modules use torch, and not Megatron."""
