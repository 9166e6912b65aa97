"""A `CorpusWriter` whose tokens other processes write."""

import os

from megatron_ext.corpus.sidecar import TokenizerRecord
from megatron_ext.corpus.writer import CorpusWriter
from megatron_ext.errors import CorpusError
from megatron_ext.files import naming

_BLOCK_BYTES = 1 << 18  # it stays in the processor's cache between the read and the sum


class SharedWriter(CorpusWriter):
    """Call `reserve` for each run of tokens, have it written there, and then call `take_written` in the same order."""

    _reserved = 0

    def reserve(self, tokens: int, masked: bool) -> list[tuple[str, int]]:
        """The file, and the byte in it, at which the next so many tokens belong; and the same for their loss mask."""
        places = [(os.fspath(self._data.name), self._reserved * self.dtype.itemsize)]
        if masked:
            places.append((os.fspath(self._open_loss_mask().name), self._reserved))
        self._reserved += tokens
        return places

    def record_tokenizer(self, tokenizer: TokenizerRecord) -> None:
        """In place of the one that it was made with."""
        self._tokenizer = tokenizer

    def take_written(self, tokens: int, largest: int) -> None:
        """Count the next so many tokens, of which `largest` is the largest, and add them to the checksum."""
        start = self.tokens * self.dtype.itemsize
        stop = start + tokens * self.dtype.itemsize
        block = memoryview(bytearray(_BLOCK_BYTES))
        with naming(self._data.name):
            while start < stop:
                count = os.preadv(self._data.fileno(), [block[: stop - start]], start)
                if not count:
                    raise CorpusError(f"{self._data.name} was cut short while it was being written.")
                self._digest.update(block[:count])
                start += count
        self._largest_token = max(self._largest_token, largest)
        self.tokens += tokens
