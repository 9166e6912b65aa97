"""The training loop, and the built-in GPT recipe on top of it."""
