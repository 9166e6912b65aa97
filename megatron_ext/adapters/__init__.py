"""Megatron's sample order for other frameworks: any map-style dataset, Lightning, Hugging Face datasets."""
