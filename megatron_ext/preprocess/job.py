"""What a worker does: turn a chunk of records into a part, unless that part is there already."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from megatron_ext.errors import CorpusError, Error
from megatron_ext.files import digest_of
from megatron_ext.preprocess import parts, readers
from megatron_ext.preprocess.inputs import Piece
from megatron_ext.preprocess.options import Options
from megatron_ext.preprocess.records import BadRecordError, NotJsonError, texts_of
from megatron_ext.preprocess.tokenizers import Tokenizer, TokenizerSpec

_BATCH_CHARACTERS = 1 << 18
_CHECK_EVERY = 8  # batches, starting with the first of each chunk


class Done(NamedTuple):
    task: int
    chunk: int
    digest: str
    skipped: int
    progress: int


class TaskEnd(NamedTuple):
    task: int
    chunks: int


@dataclass
class Job:
    folder: Path
    options: Options
    spec: TokenizerSpec
    tokenizer_digest: str
    chunk_bytes: int

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self.spec.load()
        if tokenizer.files_digest != self.tokenizer_digest:
            raise CorpusError(f"the tokenizer {self.spec.name} changed while the job ran.")
        return tokenizer

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "tokenizer"}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that decides the output, beside the inputs."""
        tokenizer = {
            "digest": self.tokenizer_digest,
            "special_tokens": self.spec.special_tokens,
            "engine": self.spec.engine,
        }
        return {"tokenizer": tokenizer, "options": self.options.describe()}

    def part_path(self, task: int, chunk: int) -> Path:
        return self.folder / f"task-{task:06}-{chunk:06}.part"

    def run_task(self, task: int, pieces: list[Piece]) -> Iterator[Done | TaskEnd]:
        for chunk, blocks in enumerate(readers.chunks(pieces, self.options, self.chunk_bytes)):
            yield from self.run_chunk(task, chunk, blocks)
        yield TaskEnd(task, chunk + 1)

    def run_chunk(self, task: int, chunk: int, blocks: list[readers.Block]) -> Iterator[Done]:
        digest = xxhash.xxh3_128(digest_of(self.settings).encode())
        for block in blocks:
            digest.update(msgspec.msgpack.encode([block.format, block.records], enc_hook=repr))
        path, name = self.part_path(task, chunk), digest.hexdigest()
        old = parts.read_part(path)
        reused = old is not None and old[0]["digest"] == name and not old[0]["skipped"]
        skipped: list[list[Any]] = []
        if not reused:
            arrays, empty = self._encode(self.documents(blocks, skipped))
            parts.write_part(path, arrays, {"digest": name, "skipped": skipped, "empty": empty})
        yield Done(task, chunk, name, len(skipped), sum(block.progress for block in blocks))

    def documents(self, blocks: list[readers.Block], skipped: list[list[Any]]) -> list[list[list[str]]]:
        documents = []
        for block in blocks:
            word = "row" if block.format in ("parquet", "arrow") else "line"
            for number, record in zip(block.numbers, block.records, strict=True):
                try:
                    if (texts := texts_of(record, block.format, self.options)) is not None:
                        documents.append(texts)
                except BadRecordError as reason:
                    can_skip = not (block.format == "json" and isinstance(reason, NotJsonError))
                    if self.options.on_error == "refuse" or not can_skip:
                        number += readers.lines_before(block.path, block.start)[1]
                        way_out = f", or leave such {word}s out with --on-error skip" if can_skip else ""
                        if block.format == "text" and self.options.text_unit == "file":
                            way_out = ", or cut the file into documents with --text-unit"
                        raise CorpusError(f"{block.path}, {word} {number}: {reason}. Mend it{way_out}.") from None
                    skipped.append([block.path, block.start, number, str(reason)])
        return documents

    def _encode(self, documents: list[list[list[str]]]) -> tuple[list[parts.Documents], list[int]]:
        """For each key, its documents and the number of empty ones. An end token joins the last sequence."""
        arrays, empty = [], []
        for key in range(len(self.options.json_keys)):
            texts = [text for document in documents for text in document[key] if text]
            owners = np.array([n for n, document in enumerate(documents) for text in document[key] if text], np.int64)
            tokens, lengths = self._tokenize(texts)
            owners, lengths = owners[lengths > 0], lengths[lengths > 0]
            counts = np.bincount(owners)
            counts = counts[counts > 0]
            if self.options.append_eod:
                last = np.cumsum(counts) - 1
                tokens = np.insert(tokens, np.cumsum(lengths)[last], self.options.eod_token or 0)
                lengths[last] += 1
            arrays.append(parts.Documents(tokens, lengths.astype("<i4"), counts.astype("<i4")))
            empty.append(len(documents) - len(counts))
        return arrays, empty

    def _tokenize(self, texts: list[str]) -> tuple[Any, Any]:
        tokens, lengths = [np.empty(0, self.options.dtype)], [np.empty(0, np.int64)]
        batch_of = np.cumsum([0, *map(len, texts)])[:-1] // _BATCH_CHARACTERS
        edges = [*np.flatnonzero(np.diff(batch_of, prepend=-1)).tolist(), len(texts)]
        for number in range(len(edges) - 1):
            batch = texts[edges[number] : edges[number + 1]]
            try:
                ids, counts = encoded = self.tokenizer.encode(batch)
            except (Error, MemoryError):
                raise
            except Exception as error:
                raise CorpusError(f"the tokenizer failed on a text near {batch[0][:60]!r}: {error}") from None
            if number % _CHECK_EVERY == 0:
                self.tokenizer.cross_check(batch, encoded)
            if ids.max(initial=0) >= self.tokenizer.vocab_size:
                raise CorpusError(f"the tokenizer gave id {ids.max()}, beyond its {self.tokenizer.vocab_size} tokens.")
            tokens.append(ids.astype(self.options.dtype))
            lengths.append(counts)
        return np.concatenate(tokens), np.concatenate(lengths)
