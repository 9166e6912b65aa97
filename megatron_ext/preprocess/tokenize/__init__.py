"""From texts to token ids. `load` chooses a tokenizer, and `documents` runs it over a chunk."""
