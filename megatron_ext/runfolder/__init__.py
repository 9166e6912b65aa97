"""Run folders: their metrics, their checkpoints, and the plan that they record. Nothing here imports torch."""
