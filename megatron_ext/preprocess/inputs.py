"""From what the user names to a stable list of files, and from those to numbered tasks."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from megatron_ext.errors import CorpusError
from megatron_ext.preprocess.streams import open_stream

FORMATS = ("auto", "jsonl", "json", "parquet", "arrow", "text")
_COMPRESSED = r"(\.(gz|zst|zstd|bz2|xz))?$"
_DATA = re.compile(r"\.(jsonl|ndjson|json|parquet|arrow|feather|txt)" + _COMPRESSED, re.IGNORECASE)
_TEXT = re.compile(r"\.(txt|text|md|rst)" + _COMPRESSED, re.IGNORECASE)
# Our own outputs, what Hugging Face's datasets puts beside its data, and Spark's copies of unfinished work.
_NOT_DATA = re.compile(
    r"(_document\.(bin|idx|meta\.json)|\.receipt\.json|\.skipped\.jsonl|\.lock|\.parts/(task-[^/]*|skipped\.jsonl)"
    r"|\.logs/[^/]*\.(out|sbatch)|/(dataset_(info|dict)|state)\.json|/_temporary/.*)$"
)


class Piece(NamedTuple):
    """A whole file, or those lines of a JSONL file that begin in a range of bytes."""

    path: str
    format: str
    size: int
    stamp: str  # changes whenever the file does
    start: int
    stop: int


def list_files(inputs: Sequence[str], say: Callable[[str], None]) -> list[str]:
    """The arguments in their order; within a folder or a glob, by path."""
    files: list[str] = []
    for name in inputs:
        literal = os.path.exists(name)
        matches = [name] if literal else sorted(glob.glob(os.path.expanduser(name), recursive=True))
        found = [path for match in matches for path in (_walk(match) if os.path.isdir(match) else [match])]
        named = set(matches)
        wanted = {
            os.path.abspath(path): path == name
            or (not _NOT_DATA.search("/" + path) and (path in named or _DATA.search(path)))
            for path in found
        }
        if others := [path for path, taken in wanted.items() if not taken]:
            say(f"Not reading {len(others)} other files in {name}, such as {others[0]}")
        if not any(wanted.values()):
            raise CorpusError(f"there is no input file at {name}.")
        files += [path for path, taken in wanted.items() if taken]
    seen: set[str] = set()
    for path in files:
        if not os.path.isfile(path):
            raise CorpusError(f"{path} is not a regular file. A pipe could not be read again on a resume.")
        if (real := os.path.realpath(path)) in seen:
            raise CorpusError(f"{path} is among the inputs twice. To repeat data, give it more weight in a blend.")
        seen.add(real)
    return files


def _walk(folder: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise CorpusError(f"{error.filename} cannot be listed: {error.strerror}.")

    found, visited = [], set()
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(os.path.realpath(root))
        folders[:] = sorted(f for f in folders if f[0] != "." and os.path.realpath(f"{root}/{f}") not in visited)
        found += [os.path.join(root, name) for name in names if name[0] != "."]
    return sorted(found)


def _identify(path: str, format: str) -> tuple[str, bool]:
    """The format, and whether the file can be cut into ranges."""
    with open_stream(path) as stream:
        head = stream.text.read(4096)
    if not head and stream.seekable and re.search(_COMPRESSED.replace("?", ""), path):
        raise CorpusError(f"{path} is empty, which no compressed file is. Fetch it again, or leave it out.")
    if format == "auto":
        if _TEXT.search(path):
            if re.match(rb'\s*\{(\s*|[^\n]*,\s*)"text"\s*:', head):
                raise CorpusError(f"{path} is named as text and looks like JSONL. Say which with --input-format.")
            format = "text"
        elif head.startswith(b"PAR1") or path.endswith(".parquet"):
            format = "parquet"
        elif head.startswith((b"ARROW1", b"\xff\xff\xff\xff")) or path.endswith((".arrow", ".feather")):
            format = "arrow"
        else:
            format = "json" if re.match(rb"\s*\[\s*[{\]]", head) else "jsonl"
    if format in ("parquet", "arrow") and not stream.seekable:
        raise CorpusError(f"{path} is a compressed {format} file. Decompress it first.")
    if head[257:263] in (b"ustar\0", b"ustar ") or head.startswith(b"PK\3\4"):
        raise CorpusError(f"{path} is an archive. Unpack it first.")
    return format, format == "jsonl" and stream.seekable


def chunk_bytes(files: Sequence[str]) -> int:
    """4 to 32 MiB, in powers of two, so that a small change to the inputs leaves the cuts where they were."""
    return 1 << min(25, max(22, (sum(map(os.path.getsize, files)) >> 11).bit_length()))


def plan_tasks(files: Sequence[str], format: str, size: int) -> list[list[Piece]]:
    """Tasks of about `size` bytes. They depend on the inputs alone, never on the number of workers."""
    tasks: list[list[Piece]] = []
    room = 0
    for piece in (piece for path in files for piece in _pieces(path, format, size)):
        if piece.stop - piece.start > room or not tasks:
            tasks.append([])
            room = size
        tasks[-1].append(piece)
        room -= piece.stop - piece.start
    return tasks


def stamp_of(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _pieces(path: str, format: str, size: int) -> Iterator[Piece]:
    stamp, total = stamp_of(path), os.path.getsize(path)
    format, can_cut = _identify(path, format)
    step = size if can_cut else total or 1
    for start in range(0, total or 1, step):
        yield Piece(path, format, total, stamp, start, min(start + step, total))
