"""The training loop and its parts: where a run starts, checkpoints, evaluation, stopping and loggers."""
