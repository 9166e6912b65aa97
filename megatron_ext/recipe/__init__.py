"""The built-in GPT recipe: typed options, and the plan, layout, model and optimizer that they describe."""
