"""A part: the tokens of one chunk of input, in one file that ends with its own record and checksum."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

VERSION = 1


class Documents(NamedTuple):
    tokens: NDArray[Any]
    lengths: NDArray[np.int32]  # of sequences
    counts: NDArray[np.int32]  # sequences in each document


def write_part(path: Path, arrays: list[Documents], record: dict[str, Any]) -> None:
    """The arrays, a JSON record, the record's length, and a checksum of all that."""
    record = {"version": VERSION, "shapes": [[len(array) for array in each] for each in arrays], **record}
    text = json.dumps(record).encode()
    partial, digest = path.with_suffix(f".{os.urandom(6).hex()}.partial"), xxhash.xxh3_128()
    blocks: list[Any] = [*(array.data for each in arrays for array in each), text, len(text).to_bytes(8, "little")]
    try:
        with partial.open("wb") as file:
            for data in blocks:
                file.write(data)
                digest.update(data)
            file.write(digest.digest())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_part(path: Path) -> tuple[dict[str, Any], memoryview] | None:
    """The record and the arrays' bytes. None if the part is missing or damaged: parts are not synced to the disk."""
    try:
        data = memoryview(path.read_bytes())
    except FileNotFoundError:
        return None
    if xxhash.xxh3_128_digest(data[:-16]) != data[-16:]:
        return None
    record = json.loads(bytes(data[-24 - int.from_bytes(data[-24:-16], "little") : -24]))
    return (record, data) if record["version"] == VERSION else None


def arrays_of(record: dict[str, Any], data: memoryview, dtype: str) -> Iterator[Documents]:
    offset = 0
    for shape in record["shapes"]:
        arrays = []
        for count, kind in zip(shape, (dtype, "<i4", "<i4"), strict=True):
            arrays.append(np.frombuffer(data, kind, count, offset))
            offset += arrays[-1].nbytes
        yield Documents(*arrays)
