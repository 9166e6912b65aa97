"""Getting Megatron running: process groups, the back end, work-arounds and CPU mode."""
