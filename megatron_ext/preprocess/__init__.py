"""From text files to corpora. Nothing here imports torch."""
