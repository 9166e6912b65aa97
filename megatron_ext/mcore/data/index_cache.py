"""Megatron's cache of index tables, used safely.

Its builder trusts whatever it finds: a pickle, a half-written file, or tables for a corpus that has since been
regenerated. So it runs in a staging folder that links only to sound entries, and what it adds is moved over whole.

An entry is a few files whose names share a *stem*, "HASH-CLASS-train-": a JSON description, and the tables.
"""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from megatron_ext.corpus.pair import Pair

Table: TypeAlias = NDArray[np.integer[Any]]

_DESCRIPTION = "description.txt"
_OUR_TOKENIZER = {"class": "megatron_ext"}
_DAMAGE = (OSError, ValueError, KeyError, IndexError, TypeError, EOFError)  # what reading an unsound entry can raise


class CorpusTables(NamedTuple):
    """The tables of one corpus, under Megatron's names. What Megatron calls a document here is a stored sequence.

    Attributes:
        document_index: The sequences of all epochs, in shuffled order.
        sample_index: [samples + 1, 2]: the entry of `document_index` in which each sample begins, and the token in it.
        shuffle_index: The sample that each position gets.
    """

    document_index: Table
    sample_index: Table
    shuffle_index: Table

    @classmethod
    def load(cls, stem: str) -> Self:
        return cls(*(_load_table(stem, name) for name in cls._fields))


class BlendTables(NamedTuple):
    """The tables of a blend, under Megatron's names.

    Attributes:
        dataset_index: The corpus of each position.
        dataset_sample_index: The position within that corpus.
    """

    dataset_index: Table
    dataset_sample_index: Table

    @classmethod
    def load(cls, stem: str) -> Self:
        return cls(*(_load_table(stem, name) for name in cls._fields))


class Staging(NamedTuple):
    """What Megatron's builder needs in order to find the sound entries.

    Attributes:
        folder: The folder to give it as its cache.
        tokenizer: The description of the tokenizer that is hashed into the entries' names.
    """

    folder: Path
    tokenizer: object


class _Entry(NamedTuple):
    """A sound entry of a cache."""

    stem: str
    tables: tuple[str, ...]
    tokenizer: object | None  # as its description has it; a blend's has none

    def files(self) -> list[Path]:
        return [Path(self.stem + _DESCRIPTION), *(Path(f"{self.stem}{name}.npy") for name in self.tables)]


@contextmanager
def staged(cache: Path | None, pairs: Mapping[str, Pair], seed: int, seq_length: int) -> Iterator[Staging]:
    """A staging folder for one run of the builder. If the block ends well, the new entries move into the cache.

    Of the ranks that see one cache, the first builds and the rest wait for it.

    Args:
        cache: Megatron's `--data-cache-path`. With None, its default places are read, and nothing is kept.
        pairs: The corpora, by their prefixes as Megatron is given them.
        seed: The seed of the order. Entries for another are left alone.
        seq_length: The sequence length of the order. Entries for another are left alone.
    """
    with ExitStack() as stack:
        if cache is None:
            folders = [Path(prefix, "cache", "GPTDataset_indices") for prefix in pairs]
            writable_cache = None
        else:
            folders = [cache]
            writable_cache = stack.enter_context(_locked_if_writable(cache))
        staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".staging-", dir=writable_cache)))
        tokenizer: object = _OUR_TOKENIZER
        for folder in folders:
            for entry in _sound_entries(folder.absolute(), pairs, seed, seq_length):
                if entry.tokenizer is not None:
                    tokenizer = entry.tokenizer
                for path in entry.files():
                    (staging / path.name).symlink_to(path)
        yield Staging(staging, tokenizer)
        if writable_cache is not None:
            _move_new_files(staging, writable_cache)


@contextmanager
def _locked_if_writable(cache: Path) -> Iterator[Path | None]:
    """Wait for the cache's lock, and give the cache; or None if it is read-only."""
    with ExitStack() as stack:
        writable_cache = None
        with suppress(OSError):  # on a file system without locks, each rank builds for itself
            cache.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((cache / ".lock").open("w"))
            writable_cache = cache
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield writable_cache


def _move_new_files(staging: Path, cache: Path) -> None:
    """Descriptions go last, so that an entry is found only once it is whole."""
    new_files = [path for path in staging.iterdir() if not path.is_symlink()]
    for path in sorted(new_files, key=lambda path: path.name.endswith(_DESCRIPTION)):
        path.replace(cache / path.name)


def _sound_entries(folder: Path, pairs: Mapping[str, Pair], seed: int, seq_length: int) -> Iterator[_Entry]:
    """The training entries that are whole and fit our corpora, oldest first."""
    for path in sorted(folder.glob(f"*-train-{_DESCRIPTION}"), key=os.path.getmtime):
        stem = str(path).removesuffix(_DESCRIPTION)
        with suppress(*_DAMAGE):
            description = json.loads(path.read_bytes())
            if description["class"] == "BlendedDataset":
                BlendTables.load(stem)
                yield _Entry(stem, BlendTables._fields, None)
            elif description["random_seed"] == seed and description["sequence_length"] == seq_length:
                pair = pairs[description["dataset_path"]]
                if _tables_fit(stem, pair, description["split_matrix"], seq_length):
                    yield _Entry(stem, CorpusTables._fields, description.get("tokenizer"))


def _tables_fit(stem: str, pair: Pair, split_matrix: list[list[float]] | None, seq_length: int) -> bool:
    """Whether an entry's tables were made for the corpus as it is now."""
    tables = CorpusTables.load(stem)
    sequences = tables.document_index
    training = _training_sequences(len(pair.lengths), split_matrix)
    if sequences.min() != training.start or sequences.max() != training.stop - 1:
        return False
    if len(sequences) % max(1, len(training)):  # they are not whole epochs
        return False
    if os.stat(stem + _DESCRIPTION).st_mtime_ns > os.stat(pair.index.path).st_ctime_ns:
        return True  # should a renamed folder have brought other lengths, reading notices

    # The index may be newer, so check that every sample still starts at a multiple of the sequence length.
    first_entries, first_tokens = tables.sample_index.T
    ends = np.cumsum(pair.lengths[sequences], dtype=np.int64)
    sample_starts = ends[first_entries] - pair.lengths[sequences[first_entries]] + first_tokens
    expected = np.arange((ends[-1] - 1) // seq_length + 1) * seq_length
    return bool(np.array_equal(sample_starts, expected))


def _training_sequences(count: int, split_matrix: list[list[float]] | None) -> range:
    """Which of `count` sequences Megatron trains on. Its matrix has each part's start and end, as fractions."""
    if not split_matrix:
        return range(count)
    start, stop = split_matrix[0]
    return range(round(start * count), round(stop * count))


def _load_table(stem: str, name: str) -> Table:
    table: Table = np.load(f"{stem}{name}.npy", mmap_mode="r", allow_pickle=False)
    return table
