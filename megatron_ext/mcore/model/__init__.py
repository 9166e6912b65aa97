"""The model: its configuration, the local layers, and looking inside its chunks."""
