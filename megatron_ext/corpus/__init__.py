"""Indexed corpora: a .bin of tokens, an .idx that locates them, and our sidecar."""
