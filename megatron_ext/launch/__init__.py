"""Starting jobs over torchrun and Slurm: render a command, then run it. Nothing here imports torch."""
