"""From datasets to batches on the device. These modules use torch, and not Megatron."""
