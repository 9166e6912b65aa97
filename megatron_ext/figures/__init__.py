"""Pictures of plans and runs. matplotlib is imported only when one is drawn."""
