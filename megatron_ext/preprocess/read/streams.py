"""A file as a stream of UTF-8 bytes, whatever its compression and its Unicode encoding."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from megatron_ext.errors import CorpusError, Error
from megatron_ext.preprocess.read.places import open_input

COMPRESSED_ENDINGS = (".gz", ".zst", ".zstd", ".bz2", ".xz")

_GZIP_START = b"\x1f\x8b"
_XZ_START = b"\xfd7zXZ\0"
_SKIPPABLE_FRAME_STARTS = [(0x184D2A50 + kind).to_bytes(4, "little") for kind in range(16)]
_ZSTD_STARTS = (b"\x28\xb5\x2f\xfd", *_SKIPPABLE_FRAME_STARTS)
_BZIP2_BLOCK_STARTS = (b"1AY&SY", b"\x17rE8P\x90")
_BUFFER_BYTES = 1 << 18


class Stream(NamedTuple):
    """An open input."""

    text: io.BufferedReader
    """Its content, decompressed, in UTF-8 and without a byte-order mark."""
    file: io.BufferedReader

    @property
    def is_plain(self) -> bool:
        """Whether `text` is the file itself, in which one can seek."""
        return self.text is self.file


@contextmanager
def open_stream(path: str, *, binary: bool = False) -> Iterator[Stream]:
    """Open an input. Within the block, an error of any library becomes a `CorpusError` that names the file.

    Args:
        path: The file.
        binary: Only decompress it. The first bytes of a binary file may look like those of UTF-16 or UTF-32.
    """
    with reading(path), open_input(path) as file:
        data = _decompressed(file)
        yield Stream(data if binary else _in_utf8(data), file)


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Name the file in whatever error its libraries raise."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or error
        raise CorpusError(f"{path} cannot be read, or is damaged or cut short: {reason}") from None


def without_compression(path: str) -> str:
    """The path in lower case, and without the ending of a compression."""
    stem, ending = os.path.splitext(path.lower())
    return stem if ending in COMPRESSED_ENDINGS else path.lower()


def _in_utf8(data: io.BufferedReader) -> io.BufferedReader:
    """UTF-8 passes unchecked and lone surrogates are kept, so that a bad character is reported with its line."""
    encoding = json.detect_encoding(data.peek(4)[:4])
    if encoding == "utf-8-sig":
        data.read(len(codecs.BOM_UTF8))
    if encoding.startswith("utf-8"):
        return data
    texts = codecs.iterdecode(_buffers(data), encoding, "surrogatepass")
    return _as_file(text.encode(errors="surrogatepass") for text in texts)


def _decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """The content decides, not the name. A file that is not compressed is returned as it is."""
    head = file.peek(10)
    if head.startswith(_GZIP_START):
        return _as_file(_buffers(gzip.GzipFile(fileobj=file)))
    if head.startswith(_ZSTD_STARTS):
        return _as_file(_members(file, _zstd_decompressor))
    if head.startswith(_XZ_START):
        return _as_file(_members(file, lzma.LZMADecompressor))
    if head.startswith(b"BZh") and head[4:10] in _BZIP2_BLOCK_STARTS:
        return _as_file(_members(file, bz2.BZ2Decompressor))
    return file


class _Decompressor(Protocol):
    """What the decompressors of bz2, lzma and zstd have in common."""

    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def _zstd_decompressor() -> _Decompressor:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})  # for `zstd --long=31`


def _members(file: io.BufferedReader, new_decompressor: Callable[[], _Decompressor]) -> Iterator[bytes]:
    """Decompress each member of a file in turn.

    bz2.open and lzma.open take a damaged later member for padding, and stop there without a word.
    """
    data = b""
    while data := data or file.read(_BUFFER_BYTES):
        data = data.lstrip(b"\0")  # padding between members
        if not data:
            continue
        decompressor = new_decompressor()
        yield decompressor.decompress(data, _BUFFER_BYTES)
        while not decompressor.eof:
            data = b""
            if decompressor.needs_input:
                data = file.read(_BUFFER_BYTES)
                if not data:
                    raise EOFError("the compressed data ends early")
            yield decompressor.decompress(data, _BUFFER_BYTES)
        data = decompressor.unused_data


def _buffers(file: io.BufferedIOBase) -> Iterator[bytes]:
    while data := file.read(_BUFFER_BYTES):
        yield data


def _as_file(buffers: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_IteratorFile(buffers), _BUFFER_BYTES)


class _IteratorFile(io.RawIOBase):
    """The bytes of an iterator, as a file."""

    def __init__(self, buffers: Iterator[bytes]) -> None:
        self._buffers = filter(None, buffers)  # an empty read would mean the end
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._buffers, b""))
        count = min(len(target), len(self._unread))
        target[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count
