"""A file as a stream of UTF-8 bytes, whatever its compression and its Unicode encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from megatron_ext.errors import CorpusError, Error

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd", b"\xfd7zXZ\0": "xz"}
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
_BLOCK = 1 << 18


class Stream(NamedTuple):
    text: io.BufferedReader
    raw: IO[bytes]
    seekable: bool  # `text` is the file itself, so it can be cut at any line


class _FromBlocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _members(raw: IO[bytes], new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """bz2.open and lzma.open take a damaged later member for padding, and stop there without a word."""
    data = b""
    while data or (data := raw.read(_BLOCK)):
        if not (data := data.lstrip(b"\0")):
            continue
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not data and not (data := raw.read(_BLOCK)):
                raise EOFError("the compressed data ends early")
            yield decompressor.decompress(data, _BLOCK)
            data = b""
        data = decompressor.unused_data


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})


def _decompressed(raw: io.BufferedReader) -> Iterator[bytes] | None:
    head = raw.peek(10)
    if head[:3] == b"BZh" and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return _members(raw, bz2.BZ2Decompressor)
    kind = next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)
    if kind == "gzip":
        file = gzip.GzipFile(fileobj=raw)
        return iter(lambda: file.read(_BLOCK), b"")
    return None if kind is None else _members(raw, _zstd if kind == "zstd" else lzma.LZMADecompressor)


def _wide_encoding(head: bytes) -> str | None:
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    zeros = bytes(byte == 0 for byte in head[:4])
    return {b"\0\1\0\1": "utf-16-le", b"\1\0\1\0": "utf-16-be"}.get(zeros)


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Name the file in whatever error its libraries raise."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise CorpusError(f"{path} cannot be read, or is damaged or cut short: {reason}") from None


@contextmanager
def open_stream(path: str) -> Iterator[Stream]:
    with reading(path), open(path, "rb") as raw:
        text: Any = raw
        if (blocks := _decompressed(raw)) is not None:
            text = io.BufferedReader(_FromBlocks(blocks), _BLOCK)
        if encoding := _wide_encoding(text.peek(4)):
            wide = text
            pieces = codecs.iterdecode(iter(lambda: wide.read(_BLOCK), b""), encoding, "surrogatepass")
            text = io.BufferedReader(_FromBlocks(piece.encode(errors="surrogatepass") for piece in pieces), _BLOCK)
        if text.peek(3).startswith(codecs.BOM_UTF8):
            text.read(3)
        yield Stream(text, raw, text is raw)
