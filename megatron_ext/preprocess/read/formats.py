"""The table of input formats. A new format is one entry of `FORMATS`.

Folders, detection, `--input-format` and its help all follow from the table.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from megatron_ext.errors import CorpusError
from megatron_ext.preprocess.read import delimited, json_array, lines, records, tables, text
from megatron_ext.preprocess.read.base import Block, Document, FileRange, ReadOptions
from megatron_ext.preprocess.read.streams import COMPRESSED_ENDINGS, open_stream, without_compression

_HEAD_BYTES = 4096


@dataclass(frozen=True, kw_only=True)
class InputFormat:
    """How files of one kind are recognised and read.

    Attributes:
        endings: The files that are taken from a folder, in lower case and without a compression's ending.
        matches: Given a file's path and its first bytes after decompression, whether it has this format.
        read: Cuts a file into records. One process may do this for all workers, so it should do little else.
        parse: Gives the document of one of `read`'s records, or None for a blank one, or raises `BadRecordError`.
        unit: What a record's number counts, for messages.
        has_keys: Whether `json_keys` applies. If not, `text_unit` does.
        splittable: An uncompressed file can be cut at any line end, and so be shared among tasks.
        compressible: The whole file may be compressed. If not, `read` opens the file itself.
    """

    endings: tuple[str, ...]
    matches: Callable[[str, bytes], bool]
    read: Callable[[FileRange, ReadOptions], Iterator[Block]]
    parse: Callable[[Any, ReadOptions], Document | None]
    unit: str = "line"
    has_keys: bool = True
    splittable: bool = False
    compressible: bool = True


# A file has the first format that matches it.
FORMATS = {
    "text": InputFormat(
        endings=(".txt",),
        matches=text.matches,
        read=text.read,
        parse=text.parse,
        has_keys=False,
    ),
    "parquet": InputFormat(
        endings=(".parquet",),
        matches=lambda path, head: head.startswith(b"PAR1") or path.lower().endswith(".parquet"),
        read=tables.read_parquet,
        parse=records.parse_row,
        unit="row",
        compressible=False,
    ),
    "arrow": InputFormat(
        endings=tables.ARROW_ENDINGS,
        matches=lambda path, head: head.startswith(tables.ARROW_STARTS) or path.lower().endswith(tables.ARROW_ENDINGS),
        read=tables.read_arrow,
        parse=records.parse_row,
        unit="row",
        compressible=False,
    ),
    "csv": InputFormat(
        endings=delimited.ENDINGS,
        matches=delimited.matches,
        read=delimited.read,
        parse=delimited.parse,
    ),
    "unquoted-tsv": InputFormat(
        endings=(),
        matches=lambda path, head: False,
        read=partial(delimited.read, quoted=False),
        parse=delimited.parse,
    ),
    "json": InputFormat(
        endings=(".json",),
        matches=json_array.matches,
        read=json_array.read,
        parse=json_array.parse,
    ),
    "jsonl": InputFormat(
        endings=(".jsonl", ".ndjson"),
        matches=lambda path, head: True,
        read=lines.read,
        parse=records.parse_json,
        splittable=True,
    ),
}

FORMAT_CHOICES = ("auto", *FORMATS)


def has_data_ending(path: str) -> bool:
    """Whether a file in a folder is taken as an input."""
    name = without_compression(path)
    return any(name.endswith(each.endings) for each in FORMATS.values())


def identify(path: str, requested: str) -> tuple[str, bool]:
    """The name of a file's format, and whether the file can be cut into ranges.

    Args:
        path: The file.
        requested: One of `FORMAT_CHOICES`.
    """
    is_arrow = requested == "arrow" or (
        requested == "auto" and without_compression(path).endswith(tables.ARROW_ENDINGS)
    )
    with open_stream(path, binary=is_arrow) as stream:  # a legacy Arrow stream begins with a length, like UTF-32
        head = stream.text.read(_HEAD_BYTES)
    if not head and stream.is_plain and path.endswith(COMPRESSED_ENDINGS):
        raise CorpusError(f"{path} is empty, which no compressed file is. Fetch it again, or leave it out.")
    if is_lfs_pointer(head):
        raise CorpusError(f"{path} is a Git LFS pointer, and not the data. Fetch that with `git lfs pull`.")
    if _is_archive(head):
        raise CorpusError(f"{path} is an archive. Unpack it first.")
    name = requested
    if requested == "auto":
        name = next(name for name, each in FORMATS.items() if each.matches(path, head))
    if not stream.is_plain and not FORMATS[name].compressible:
        raise CorpusError(f"{path} is a compressed {name} file. Decompress it first.")
    return name, stream.is_plain and FORMATS[name].splittable


def is_lfs_pointer(head: bytes) -> bool:
    """Whether these are the first bytes of what Git LFS leaves in place of a file."""
    return head.startswith(b"version https://git-lfs.github.com/spec/")


def _is_archive(head: bytes) -> bool:
    is_tar = head[257:263] in (b"ustar\0", b"ustar ")
    return is_tar or head.startswith(b"PK\3\4")
