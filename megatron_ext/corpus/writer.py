"""`CorpusWriter`: Megatron's .bin and .idx, in bounded memory, appearing whole or not at all."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import xxhash
from numpy.typing import ArrayLike, DTypeLike, NDArray

from megatron_ext.corpus import sidecar
from megatron_ext.corpus.format import DTYPE_CODES, HEADER, MAGIC, VERSION
from megatron_ext.corpus.prefixes import absolute_prefix
from megatron_ext.corpus.sidecar import LOSS_MASK_SUFFIX, TokenizerRecord
from megatron_ext.errors import ConfigError, CorpusError, whole
from megatron_ext.files import StrPath, checksum, locked, naming, sync

_SUFFIXES = (".bin", LOSS_MASK_SUFFIX, sidecar.SUFFIX, ".idx")  # in the order in which the files appear
_BLOCK_BYTES = 1 << 20


class CorpusWriter:
    """Writes documents of token ids as a corpus that Megatron reads too.

    Use it in a `with` block. The files appear when the block ends. After an error, whatever was at `prefix` before is
    untouched.

    Args:
        prefix: Where to write PREFIX.bin, PREFIX.idx and the sidecar PREFIX.meta.json. Missing folders are made.
        dtype: The type of the stored tokens: uint8, int8, int16, uint16, int32 or int64. A token that does not fit is
            refused.
        eod_token: The EOS token to record in the sidecar. The writer does not append it.
        tokenizer: The `tokenizer` of another corpus, to record in the sidecar.

    Attributes:
        prefix: The absolute prefix.
        dtype: The type of the stored tokens.
        documents: The documents written so far.
        sequences: The sequences written so far.
        tokens: The tokens written so far.
        empty_documents: The documents that were left out because they had no tokens.
    """

    def __init__(
        self,
        prefix: StrPath,
        *,
        dtype: DTypeLike = "int32",
        eod_token: int | None = None,
        tokenizer: TokenizerRecord | None = None,
    ) -> None:
        self.prefix = absolute_prefix(prefix)
        self.dtype = _writable_dtype(dtype)
        self._largest_allowed = int(np.iinfo(self.dtype).max)
        if eod_token is not None:
            eod_token = whole("eod_token", eod_token, 0)
            if eod_token > self._largest_allowed:
                raise ConfigError(
                    f"the EOS token {eod_token} does not fit {self.dtype}. Use a wider dtype, such as int32."
                )
        if tokenizer is not None and not sidecar.is_tokenizer_record(tokenizer):
            raise ConfigError(f"tokenizer takes the `tokenizer` of a preprocessed Corpus, not {tokenizer!r:.60}.")
        self.documents = 0
        self.sequences = 0
        self.tokens = 0
        self.empty_documents = 0
        self._eod_token = eod_token
        self._tokenizer = tokenizer
        self._largest_token = 0
        self._digest = xxhash.xxh3_128()
        self._closed = False
        self._is_only_copy = False
        self._loss_mask: IO[bytes] | None = None  # from the first document that has one
        self._open_files()

    def _open_files(self) -> None:
        """The index starts with its counts, so its arrays wait in temporary files until the end."""
        folder = Path(self.prefix).parent
        folder.mkdir(parents=True, exist_ok=True)
        busy = CorpusError(f"another job is writing {self.prefix}. Wait for it, or use another prefix.")
        with ExitStack() as stack:
            stack.enter_context(locked(Path(self.prefix + ".writing"), busy))
            sidecar.refuse_later_version(self.prefix)
            stack.callback(self._discard)
            self._partial(".bin").unlink(missing_ok=True)  # a killed job's worker may still be writing to it
            self._data = stack.enter_context(self._partial(".bin").open("w+b"))
            self._lengths = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            self._sequence_counts = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            self._cleanup = stack.pop_all()

    def add(self, tokens: ArrayLike, loss_mask: ArrayLike | None = None) -> None:
        """Add a document. An empty one is left out, and counted in `empty_documents`.

        Args:
            tokens: Its token ids: a list, an array or a tensor.
            loss_mask: For each token, 1 if it is a label that counts, or else 0. It goes to PREFIX.loss_mask. By
                default, all count.
        """
        array = self._checked(tokens)
        mask = self._checked_mask(loss_mask, len(array))
        if not len(array):
            self.empty_documents += 1
            return
        self._write(array, mask)
        self.extend_index(np.array([len(array)]), np.array([1]))

    def add_sequences(self, sequences: Iterable[ArrayLike]) -> None:
        """Add one document that consists of several sequences, such as sentences.

        Args:
            sequences: The token ids of each sequence. Empty sequences are left out.
        """
        arrays = [array for array in map(self._checked, sequences) if len(array)]
        if not arrays:
            self.empty_documents += 1
            return
        for array in arrays:
            self._write(array)
        self.extend_index(np.array([len(array) for array in arrays]), np.array([len(arrays)]))

    def extend_tokens(self, tokens: ArrayLike, loss_mask: ArrayLike | None = None) -> None:
        """Add the tokens of many documents at once. `extend_index` must say where they begin and end.

        Args:
            tokens: Token ids, end to end.
            loss_mask: As for `add`.
        """
        array = self._checked(tokens)
        self._write(array, self._checked_mask(loss_mask, len(array)))

    def extend_index(self, lengths: NDArray[np.integer], sequence_counts: NDArray[np.integer]) -> None:
        """Add the structure of the tokens that go to `extend_tokens`.

        Args:
            lengths: The tokens in each of the next sequences.
            sequence_counts: The sequences in each of the next documents.
        """
        if len(lengths) and lengths.max() >= 2**31:
            raise CorpusError(f"{self.prefix}: a sequence of {lengths.max()} tokens is beyond the format's 2^31 - 1.")
        try:
            self._lengths.write(lengths.astype("<i4").tobytes())
            self._sequence_counts.write(sequence_counts.astype("<i4").tobytes())
        except OSError:
            with naming(self.prefix + ".idx"):  # around the writes, it would slow every document
                raise
        self.sequences += len(lengths)
        self.documents += len(sequence_counts)

    def close(self) -> None:
        """Write the index and put the files in place."""
        if self._closed:
            return
        try:
            with naming(self._data.name):
                self._data.close()
            if self._loss_mask:
                with naming(self._loss_mask.name):
                    self._loss_mask.close()
            with naming(self._partial(".idx")):
                self._write_index()
            with naming(self._partial(sidecar.SUFFIX)):
                self._write_sidecar()
            self._publish()
        finally:
            self.abort()

    def abort(self) -> None:
        """Discard whatever has not been put in place."""
        self._closed = True
        with suppress(OSError):  # on a full disk, closing a file fails as its writes did
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()

    def _partial(self, suffix: str) -> Path:
        return Path(f"{self.prefix}{suffix}.partial")

    def _discard(self) -> None:
        if not self._is_only_copy:
            for suffix in _SUFFIXES:
                self._partial(suffix).unlink(missing_ok=True)

    def _checked(self, tokens: ArrayLike) -> NDArray[np.integer]:
        """`tokens` in our dtype. A plain cast would wrap a token that is too large."""
        if self._closed:
            raise CorpusError(f"the writer of {self.prefix} is closed.")
        array = _as_ids(tokens)
        if array is None:
            raise self._bad_document(f"a document is a flat sequence of whole numbers; got {tokens!r:.60}.")
        if array.size:
            smallest = int(array.min())
            largest = int(array.max())
            if smallest < 0:
                raise self._bad_document(f"token {smallest} is negative.")
            if largest > self._largest_allowed:
                raise self._bad_document(
                    f"token {largest} does not fit {self.dtype}. Use a wider dtype, such as int32."
                )
        return np.ascontiguousarray(array, self.dtype)

    def _checked_mask(self, loss_mask: ArrayLike | None, tokens: int) -> NDArray[np.uint8] | None:
        if loss_mask is None:
            return None
        mask = _as_array(loss_mask)
        if mask is None or mask.shape != (tokens,):
            raise self._bad_document(f"its loss_mask needs one entry for each of its {tokens} tokens.")
        if mask.dtype.kind not in "biuf" or not ((mask == 0) | (mask == 1)).all():
            raise self._bad_document(f"a loss_mask holds only 0 and 1; got {loss_mask!r:.60}.")
        return mask.astype(np.uint8)

    def _bad_document(self, reason: str) -> CorpusError:
        return CorpusError(f"{self.prefix}, document {self.documents}: {reason}")

    def _open_loss_mask(self) -> IO[bytes]:
        """All tokens so far count."""
        if self._loss_mask is None:
            self._partial(LOSS_MASK_SUFFIX).unlink(missing_ok=True)
            self._loss_mask = self._cleanup.enter_context(self._partial(LOSS_MASK_SUFFIX).open("wb"))
            for start in range(0, self.tokens, _BLOCK_BYTES):
                self._loss_mask.write(b"\1" * min(_BLOCK_BYTES, self.tokens - start))
        return self._loss_mask

    def _write(self, tokens: NDArray[np.integer], mask: NDArray[np.uint8] | None = None) -> None:
        if mask is not None or self._loss_mask:
            with naming(self._partial(LOSS_MASK_SUFFIX)):
                self._open_loss_mask().write(b"\1" * len(tokens) if mask is None else mask.data)
        try:
            self._data.write(tokens.data)
        except OSError:
            with naming(self._data.name):
                raise
        self._digest.update(tokens.data)
        self._largest_token = max(self._largest_token, int(tokens.max(initial=0)))
        self.tokens += len(tokens)

    def _write_index(self) -> None:
        with self._partial(".idx").open("wb") as file:
            file.write(HEADER.pack(MAGIC, VERSION, DTYPE_CODES[self.dtype.name], self.sequences, self.documents + 1))
            for lengths in _read_back(self._lengths):
                file.write(lengths.data)
            tokens = self._write_offsets(file)
            sequences = self._write_boundaries(file)
        if tokens != self.tokens or sequences != self.sequences:
            raise CorpusError(f"{self.prefix}: the index accounts for {tokens} tokens, and {self.tokens} were written.")

    def _write_offsets(self, file: IO[bytes]) -> int:
        """Write each sequence's offset in bytes, and return the tokens in all sequences."""
        tokens = 0
        for lengths in _read_back(self._lengths):
            ends = tokens + np.cumsum(lengths, dtype="<i8")
            offsets = (ends - lengths) * self.dtype.itemsize
            file.write(offsets.data)
            tokens = int(ends[-1])
        return tokens

    def _write_boundaries(self, file: IO[bytes]) -> int:
        """Write 0 and then where each document ends, and return the sequences in all documents."""
        sequences = 0
        file.write(bytes(8))
        for counts in _read_back(self._sequence_counts):
            ends = sequences + np.cumsum(counts, dtype="<i8")
            file.write(ends.data)
            sequences = int(ends[-1])
        return sequences

    def _write_sidecar(self) -> None:
        sampled = []
        for suffix in (".idx", ".bin", LOSS_MASK_SUFFIX) if self._loss_mask else (".idx", ".bin"):
            with self._partial(suffix).open("rb") as file:
                sampled.append(sidecar.Sampled.of(file))
        record = sidecar.Sidecar(
            version=sidecar.MASKED_VERSION if self._loss_mask else sidecar.VERSION,
            loss_mask_checksum=checksum(self._partial(LOSS_MASK_SUFFIX)) if self._loss_mask else None,
            documents=self.documents,
            sequences=self.sequences,
            tokens=self.tokens,
            dtype=self.dtype.name,
            max_token=self._largest_token if self.tokens else None,
            bin_checksum=self._digest.hexdigest(),
            idx_checksum=checksum(self._partial(".idx")),
            fingerprint=sidecar.fingerprint(sampled),
            eod_token=self._eod_token,
            tokenizer=self._tokenizer,
        )
        self._partial(sidecar.SUFFIX).write_text(record.text(), encoding="utf-8")

    def _publish(self) -> None:
        """The old index goes first and the new one comes last, so no kill leaves an index beside the wrong tokens."""
        folder = Path(self.prefix).parent
        suffixes = [suffix for suffix in _SUFFIXES if self._loss_mask or suffix != LOSS_MASK_SUFFIX]
        for suffix in suffixes:
            sync(self._partial(suffix))
        Path(self.prefix + ".idx").unlink(missing_ok=True)
        self._is_only_copy = True
        try:
            Path(self.prefix + LOSS_MASK_SUFFIX).unlink(missing_ok=True)
            sync(folder)
            for suffix in suffixes:
                self._partial(suffix).replace(self.prefix + suffix)
        except OSError as error:
            error.strerror = f"{error.strerror} (the corpus is whole: take .partial off the names of its files)"
            raise
        sync(folder)


def _writable_dtype(dtype: DTypeLike) -> np.dtype[np.integer]:
    """In this machine's byte order."""
    with suppress(TypeError):
        name = np.dtype(dtype).name
        if name in DTYPE_CODES:
            return np.dtype(name)
    raise ConfigError(f"dtype must be one of {', '.join(DTYPE_CODES)}, not {dtype!r}.")


def _as_array(values: ArrayLike) -> NDArray[Any] | None:
    """None for lists of unequal lengths."""
    if hasattr(values, "cpu"):  # a tensor, on any device
        values = values.cpu()
    try:
        return np.asarray(values)
    except ValueError:
        return None


def _as_ids(tokens: ArrayLike) -> NDArray[np.integer] | None:
    """None unless `tokens` is a flat sequence of whole numbers."""
    array = _as_array(tokens)
    if array is None or array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        return None
    return array


def _read_back(file: IO[bytes]) -> Iterator[NDArray[np.int32]]:
    """The numbers in a temporary file, a block at a time."""
    file.seek(0)
    while block := file.read(_BLOCK_BYTES):
        yield np.frombuffer(block, "<i4")
