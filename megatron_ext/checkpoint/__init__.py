"""Saving and restoring a run on all ranks. It names, publishes and deletes checkpoints only through `RunFolder`."""
