"""The work of `doctor --train`: short runs that show whether a machine trains correctly, and how fast."""
