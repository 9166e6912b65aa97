"""The sample order: from a position to tokens and documents, by arithmetic alone."""
