"""Megatron's cache of index tables, used safely.

Its builder trusts whatever it finds: a pickle, a half-written file, or tables for a corpus that has since been
regenerated. So it runs in a staging folder that links only to sound entries, and what it adds is moved over whole.
"""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.corpus.pair import Pair

TABLES = ("document_index", "sample_index", "shuffle_index")
BLEND_TABLES = ("dataset_index", "dataset_sample_index")
_DESCRIPTION = "description.txt"


def load_tables(stem: str, names: tuple[str, ...]) -> list[Any]:
    return [np.load(f"{stem}{name}.npy", mmap_mode="r", allow_pickle=False) for name in names]


def _fits(stem: str, description: dict[str, Any], pair: Pair) -> bool:
    documents, samples, _ = load_tables(stem, TABLES)
    lengths, length = pair.lengths, description["sequence_length"]
    first, last = (round(edge * len(lengths)) for edge in (description["split_matrix"] or [(0, 1)])[0])
    if (documents.min(), documents.max(), len(documents) % max(1, last - first)) != (first, last - 1, 0):
        return False
    if os.stat(stem + _DESCRIPTION).st_mtime_ns > os.stat(pair.index.path).st_ctime_ns:
        return True  # should a renamed folder have brought other lengths, reading notices
    # The index may be newer, so check that every sample still starts at a multiple of the sequence length.
    ends = np.cumsum(lengths[documents], dtype=np.int64)
    starts = ends[samples[:, 0]] - lengths[documents[samples[:, 0]]] + samples[:, 1]
    return bool(np.array_equal(starts, np.arange((ends[-1] - 1) // length + 1) * length))


def _sound_entries(
    folder: Path, pairs: Mapping[str, Pair], seed: int, seq_length: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    for path in sorted(folder.glob(f"*-train-{_DESCRIPTION}"), key=os.path.getmtime):
        stem = str(path).removesuffix(_DESCRIPTION)
        with suppress(OSError, ValueError, KeyError, IndexError, TypeError, EOFError):
            description = json.loads(path.read_bytes())
            if description["class"] == "BlendedDataset":
                load_tables(stem, BLEND_TABLES)
                yield stem, {}
            elif (description["random_seed"], description["sequence_length"]) == (seed, seq_length) and _fits(
                stem, description, pairs[description["dataset_path"]]
            ):
                yield stem, description


@contextmanager
def staged(cache: Path | None, pairs: Mapping[str, Pair], seed: int, seq_length: int) -> Iterator[tuple[str, Any]]:
    """The staging folder, and the description of the tokenizer that is part of the cached entries' names.

    Of the ranks that see one folder, the first builds and the rest wait for it. Without `cache`, Megatron's default
    places are read, and nothing is kept.
    """
    with ExitStack() as stack:
        writable = None
        if cache:
            with suppress(OSError):
                cache.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((cache / ".lock").open("w"))
                writable = cache
                fcntl.flock(lock, fcntl.LOCK_EX)
        staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".staging-", dir=writable)))
        tokenizer = {"class": "megatron_ext"}
        for folder in [cache] if cache else [Path(prefix, "cache", "GPTDataset_indices") for prefix in pairs]:
            for stem, description in _sound_entries(folder.absolute(), pairs, seed, seq_length):
                tokenizer = description.get("tokenizer", tokenizer)
                for name in (_DESCRIPTION, *(f"{table}.npy" for table in (TABLES if description else BLEND_TABLES))):
                    (staging / os.path.basename(stem + name)).symlink_to(stem + name)
        yield str(staging), tokenizer
        new = [path for path in staging.iterdir() if not path.is_symlink()]
        for path in sorted(new, key=lambda path: path.name.endswith(_DESCRIPTION)) if writable else ():
            path.replace(staging.parent / path.name)
