"""`CorpusWriter`: Megatron's .bin and .idx, in flat memory, appearing whole or not at all."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import xxhash
from numpy.typing import ArrayLike, DTypeLike, NDArray

from megatron_ext.corpus import sidecar
from megatron_ext.corpus.format import DTYPE_CODES, HEADER, MAGIC
from megatron_ext.errors import ConfigError, CorpusError, whole
from megatron_ext.files import StrPath, checksum, locked, sync

_SUFFIXES = (".bin", sidecar.SUFFIX, ".idx")  # in the order in which they appear


class CorpusWriter:
    """Use it in a `with` block: after an error, whatever was at `prefix` before is untouched."""

    def __init__(
        self,
        prefix: StrPath,
        *,
        dtype: DTypeLike = "int32",
        eod_token: int | None = None,
        tokenizer: dict[str, Any] | None = None,
    ) -> None:
        """`eod_token` and `tokenizer`, which is another corpus's, go into the sidecar. Nothing is appended."""
        try:
            self.dtype = np.dtype(np.dtype(dtype).name)
            self._code = DTYPE_CODES[self.dtype.name]
        except (TypeError, KeyError):
            raise ConfigError(f"dtype must be one of {', '.join(DTYPE_CODES)}, not {dtype!r}.") from None
        self.prefix = os.path.abspath(prefix)
        self.documents = self.sequences = self.tokens = self.empty_documents = 0
        self._eod_token = None if eod_token is None else whole("eod_token", eod_token, 0)
        if (self._eod_token or 0) > np.iinfo(self.dtype).max:
            raise ConfigError(f"the end token {eod_token} does not fit {self.dtype}. Use a wider dtype, such as int32.")
        if not sidecar.describes_tokenizer(tokenizer):
            raise ConfigError(f"tokenizer takes the `tokenizer` of a preprocessed Corpus, not {tokenizer!r:.60}.")
        self._tokenizer = tokenizer
        self._max_token = -1
        self._digest = xxhash.xxh3_128()
        self._closed = False
        folder = Path(self.prefix).parent
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            busy = CorpusError(f"another job is writing {self.prefix}. Wait for it, or use another prefix.")
            stack.enter_context(locked(Path(self.prefix + ".writing"), busy))
            for suffix in _SUFFIXES:
                stack.callback(self._partial(suffix).unlink, missing_ok=True)
            self._data = stack.enter_context(self._partial(".bin").open("wb"))
            self._lengths = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            self._counts = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            self._cleanup = stack.pop_all()

    def _partial(self, suffix: str) -> Path:
        return Path(f"{self.prefix}{suffix}.partial")

    def add(self, tokens: ArrayLike) -> None:
        """Add a document. An empty one is left out, and counted in `empty_documents`."""
        self.add_sequences([tokens])

    def add_sequences(self, sequences: Iterable[ArrayLike]) -> None:
        """Add one document that consists of several sequences."""
        parts = [part for part in map(self._checked, sequences) if len(part)]
        if not parts:
            self.empty_documents += 1
            return
        for part in parts:
            self._write(part)
        self.extend_index(np.array([len(part) for part in parts]), np.array([len(parts)]))

    def extend_tokens(self, tokens: ArrayLike) -> None:
        """The bulk path: add tokens here, and their structure with `extend_index`."""
        self._write(self._checked(tokens))

    def extend_index(self, lengths: NDArray[Any], sequence_counts: NDArray[Any]) -> None:
        """Add the lengths of sequences, and the number of sequences in each document."""
        if len(lengths) and lengths.max() >= 2**31:
            raise CorpusError(f"{self.prefix}: a sequence of {lengths.max()} tokens is beyond the format's 2^31 - 1.")
        self._lengths.write(lengths.astype("<i4").tobytes())
        self._counts.write(sequence_counts.astype("<i4").tobytes())
        self.sequences += len(lengths)
        self.documents += len(sequence_counts)

    def _checked(self, tokens: Any) -> NDArray[Any]:
        if self._closed:
            raise CorpusError(f"the writer of {self.prefix} is closed.")
        where = f"{self.prefix}, document {self.documents}"
        try:
            array = np.asarray(tokens.cpu() if hasattr(tokens, "cpu") else tokens)
        except ValueError:
            array = np.empty((1, 1))
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise CorpusError(f"{where}: a document is a flat sequence of whole numbers; got {tokens!r:.60}.")
        if array.size:
            low, high = int(array.min()), int(array.max())
            if low < 0:
                raise CorpusError(f"{where}: token {low} is negative.")
            if high >> (8 * self.dtype.itemsize - (self.dtype.kind == "i")):
                raise CorpusError(f"{where}: token {high} does not fit {self.dtype}. Use a wider dtype, such as int32.")
        return np.ascontiguousarray(array, self.dtype)

    def _write(self, tokens: NDArray[Any]) -> None:
        self._data.write(tokens.data)
        self._digest.update(tokens.data)
        self._max_token = max(self._max_token, int(tokens.max(initial=0)))
        self.tokens += len(tokens)

    def close(self) -> None:
        """Write the index and put the files in place."""
        if self._closed:
            return
        try:
            self._data.close()
            self._write_index()
            self._write_sidecar()
            for suffix in _SUFFIXES:
                sync(self._partial(suffix))
            # Without an index the pair is refused, so the old index can never describe the new tokens.
            Path(self.prefix + ".idx").unlink(missing_ok=True)
            sync(Path(self.prefix).parent)
            for suffix in _SUFFIXES:
                self._partial(suffix).replace(self.prefix + suffix)
            sync(Path(self.prefix).parent)
        finally:
            self.abort()

    def abort(self) -> None:
        """Discard whatever has not been put in place."""
        self._closed = True
        with suppress(OSError):  # on a full disk, closing a file fails as its writes did
            self._cleanup.close()

    def _write_index(self) -> None:
        with self._partial(".idx").open("wb") as file:
            file.write(HEADER.pack(MAGIC, 1, self._code, self.sequences, self.documents + 1))
            for lengths in _blocks(self._lengths):
                file.write(lengths.data)
            tokens = sequences = 0
            for lengths in _blocks(self._lengths):
                ends = tokens + np.cumsum(lengths, dtype="<i8")
                file.write(((ends - lengths) * self.dtype.itemsize).data)
                tokens = int(ends[-1])
            file.write(bytes(8))
            for counts in _blocks(self._counts):
                ends = sequences + np.cumsum(counts, dtype="<i8")
                file.write(ends.data)
                sequences = int(ends[-1])
        if (tokens, sequences) != (self.tokens, self.sequences):
            raise CorpusError(f"{self.prefix}: the index accounts for {tokens} tokens, and {self.tokens} were written.")

    def _write_sidecar(self) -> None:
        with self._partial(".idx").open("rb") as index, self._partial(".bin").open("rb") as data:
            fingerprint = sidecar.fingerprint(index, data)
        about = sidecar.Sidecar(
            documents=self.documents,
            sequences=self.sequences,
            tokens=self.tokens,
            dtype=self.dtype.name,
            max_token=self._max_token if self.tokens else None,
            bin_checksum=self._digest.hexdigest(),
            idx_checksum=checksum(self._partial(".idx")),
            fingerprint=fingerprint,
            eod_token=self._eod_token,
            tokenizer=self._tokenizer,
        )
        self._partial(sidecar.SUFFIX).write_text(about.text(), encoding="utf-8")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()


def _blocks(file: IO[bytes]) -> Iterator[NDArray[np.int32]]:
    file.seek(0)
    while block := file.read(1 << 20):
        yield np.frombuffer(block, "<i4")
