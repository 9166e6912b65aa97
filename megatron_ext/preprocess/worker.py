"""What a worker process does: turn a chunk of records into a part, and later copy that part into the corpus."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import msgspec
import xxhash

from megatron_ext.files import digest_of, naming
from megatron_ext.preprocess.parts import KeyTokens, PartRecord, read_part, write_part
from megatron_ext.preprocess.read.base import ReadOptions
from megatron_ext.preprocess.read.chunks import Chunk, Task, parse_chunk, read_chunks
from megatron_ext.preprocess.receipts import OutputSettings, Settings, TaskReceipt, TokenizerSettings
from megatron_ext.preprocess.tokenize.chat import ChatEncoder, EncodedChat
from megatron_ext.preprocess.tokenize.documents import DocumentEncoder

_REPORT_SECONDS = 1
_BATCHES_PER_CHECK = 2  # starting with the first of each chunk


class ChunkRequest(NamedTuple):
    """A chunk that is read already, and its place."""

    task: int
    number: int
    chunk: Chunk


class ChunkResult(NamedTuple):
    """A chunk's part is on the disk."""

    task: int
    number: int
    digest: str
    skipped: int
    file_bytes: int


class TasksRequest(NamedTuple):
    """Whole tasks. Several go together, as each message costs the parent time, and the parent is serial."""

    tasks: list[Task]


class BytesDone(NamedTuple):
    """So many more bytes of the tasks' files are done."""

    file_bytes: int


class PlacedPart(NamedTuple):
    """A part, and where its tokens belong in the pairs that are being written."""

    task: int
    path: str
    record: PartRecord
    targets: list[list[tuple[str, int]]]
    """For each key, a file and the byte at which to begin: for the tokens, and then for any loss mask."""


class CopyRequest(NamedTuple):
    """Copy these parts' tokens to their places."""

    number: int
    parts: list[PlacedPart]


class CopiedTokens(NamedTuple):
    """What a pair's index and sidecar need to know of them."""

    sequence_lengths: bytes
    sequence_counts: bytes
    largest: int
    spelled: int


class CopyResult(NamedTuple):
    """For each part, an entry for each key, or None if the part is damaged."""

    number: int
    parts: list[list[CopiedTokens] | None]


class DeleteRequest(NamedTuple):
    """Files that are no longer needed."""

    paths: list[Path]


Request: TypeAlias = TasksRequest | ChunkRequest | CopyRequest | DeleteRequest
Result: TypeAlias = BytesDone | ChunkResult | CopyResult


@dataclass(frozen=True)
class Preprocessor:
    """How the inputs become parts, and where those go. Every worker has a copy.

    Attributes:
        prefix: The absolute output prefix.
        reading: How records are read.
        encoder: How documents are tokenized.
        chunk_bytes: The size of tasks and chunks.
    """

    prefix: str
    reading: ReadOptions
    encoder: DocumentEncoder
    chunk_bytes: int

    @cached_property
    def settings(self) -> Settings:
        """What stored work must have been made with, to be used again."""
        encoder = self.encoder
        return Settings(
            tokenizer=TokenizerSettings(
                digest=encoder.files_digest, special_tokens=encoder.spec.special_tokens, engine=encoder.spec.engine
            ),
            options=OutputSettings(
                json_keys=self.reading.json_keys,
                append_eod=encoder.append_eod,
                eod_token=encoder.eod_token,
                dtype=encoder.dtype,
                input_format=self.reading.input_format,
                text_unit=self.reading.text_unit,
                max_document_bytes=int(self.reading.max_document_bytes),
                chat_template=encoder.template_digest if isinstance(encoder, ChatEncoder) else None,
            ),
        )

    @cached_property
    def folder(self) -> Path:
        """Holds the parts and the tasks' receipts, until they are joined."""
        return Path(self.prefix + ".parts")

    @property
    def output_prefixes(self) -> list[str]:
        """That of each key's pair."""
        return [f"{self.prefix}_{key}_document" for key in self.reading.outputs]

    def part_path(self, task: int, chunk: int) -> Path:
        """The file of one chunk's tokens."""
        return self.folder / f"task-{task:06}-{chunk:06}.part"

    def receipt_path(self, task: int) -> Path:
        """The file that says that a task is finished."""
        return self.folder / f"task-{task:06}.json"

    def valid_receipt(self, task: Task) -> TaskReceipt | None:
        """The task's receipt, if it holds for these inputs and settings and all its parts exist."""
        receipt = TaskReceipt.read(self.receipt_path(task.number))
        if receipt is None or receipt.settings != self.settings or receipt.inputs != task.ranges:
            return None
        if receipt.skipped and self.reading.on_error != "skip":
            return None
        if not all(self.part_path(task.number, chunk).exists() for chunk in range(len(receipt.parts))):
            return None
        return receipt

    def requests_of(self, task: Task) -> Iterator[ChunkRequest]:
        """Read a task, chunk by chunk."""
        for number, chunk in enumerate(read_chunks(task, self.reading, self.chunk_bytes)):
            yield ChunkRequest(task.number, number, chunk)

    def write_receipt(self, task: Task, results: list[ChunkResult]) -> None:
        """Mark the task as finished. `results` are those of all its chunks, in their order."""
        receipt = TaskReceipt(
            tokenizer=self.settings.tokenizer,
            options=self.settings.options,
            inputs=task.ranges,
            parts=[each.digest for each in results],
            skipped=sum(each.skipped for each in results),
        )
        receipt.write(self.receipt_path(task.number), durable=False)

    def handle(self, request: Request) -> Iterator[Result]:
        """A worker's answers to one request."""
        if isinstance(request, ChunkRequest):  # another process has read it
            yield self._make_part(request)
        elif isinstance(request, CopyRequest):
            yield CopyResult(request.number, [self._copy_part(part) for part in request.parts])
        elif isinstance(request, DeleteRequest):
            for path in request.paths:
                path.unlink(missing_ok=True)
        else:
            yield from self._do_tasks(request.tasks)

    def _do_tasks(self, tasks: list[Task]) -> Iterator[BytesDone]:
        unreported = 0
        last_report = time.monotonic()
        for task in tasks:
            self.receipt_path(task.number).unlink(missing_ok=True)
            results = []
            for result in map(self._make_part, self.requests_of(task)):  # frees a chunk before reading the next
                results.append(result)
                unreported += result.file_bytes
                if time.monotonic() - last_report > _REPORT_SECONDS:
                    yield BytesDone(unreported)
                    unreported = 0
                    last_report = time.monotonic()
            self.write_receipt(task, results)
        yield BytesDone(unreported)

    def _copy_part(self, placed: PlacedPart) -> list[CopiedTokens] | None:
        part = read_part(Path(placed.path))
        if part is None or part.record != placed.record:
            return None
        copied = []
        for key, documents in enumerate(part.documents(self.encoder.dtype)):
            arrays = [array for array in (documents.tokens, documents.loss_mask) if array is not None]
            for (target, start), array in zip(placed.targets[key], arrays, strict=True):
                with naming(target), open(target, "r+b") as file:
                    file.seek(start)
                    file.write(array.data)
                    file.flush()
                    os.fsync(file.fileno())  # or the parent would have all of it to flush at the end
            copied.append(
                CopiedTokens(
                    sequence_lengths=documents.sequence_lengths.tobytes(),
                    sequence_counts=documents.sequence_counts.tobytes(),
                    largest=int(documents.tokens.max(initial=0)),
                    spelled=part.record.spelled[key] if part.record.spelled else self.encoder.count_spelled(documents),
                )
            )
        return copied

    def _make_part(self, request: ChunkRequest) -> ChunkResult:
        path = self.part_path(request.task, request.number)
        digest = self._digest(request.chunk)
        skipped = 0
        if not _is_reusable(path, digest):
            skipped = self._tokenize(request.chunk, path, digest)
        file_bytes = sum(block.file_bytes for block in request.chunk)
        return ChunkResult(request.task, request.number, digest, skipped, file_bytes)

    def _digest(self, chunk: Chunk) -> str:
        """Of all that a part depends on. The file's name and time are not among that."""
        digest = xxhash.xxh3_128(digest_of(msgspec.to_builtins(self.settings)).encode())
        for block in chunk:
            digest.update(msgspec.msgpack.encode([block.source.format, block.records], enc_hook=repr))
        return digest.hexdigest()

    def _tokenize(self, chunk: Chunk, path: Path, digest: str) -> int:
        """Write the part, and return how many records were skipped."""
        encoder = self.encoder
        keys = [KeyTokens() for _ in self.reading.outputs]
        skipped = []
        if isinstance(encoder, ChatEncoder):
            batches = parse_chunk(chunk, self.reading, partial(encoder.encode_chat, options=self.reading))
            add = partial(_add_chats, encoder)
        else:
            batches = parse_chunk(chunk, self.reading)
            add = partial(_add_texts, encoder)
        for number, batch in enumerate(batches):
            add(keys, batch.documents, cross_check=number % _BATCHES_PER_CHECK == 0)
            skipped += batch.skipped
        write_part(path, keys, digest=digest, skipped=skipped)
        return len(skipped)


def _add_texts(
    encoder: DocumentEncoder, keys: list[KeyTokens], documents: list[list[list[str]]], *, cross_check: bool
) -> None:
    """Tokenize a batch of documents, each of which has its texts for each key."""
    for place, key in enumerate(keys):
        tokenized = encoder.encode([document[place] for document in documents], cross_check=cross_check)
        key.add(tokenized, len(documents), encoder.count_spelled(tokenized))


def _add_chats(encoder: ChatEncoder, keys: list[KeyTokens], chats: list[EncodedChat], *, cross_check: bool) -> None:
    """Chats have a single key."""
    (key,) = keys
    key.add(encoder.joined(chats, cross_check=cross_check), len(chats), spelled=0)
    key.stop_tokens.update(*(chat.stop_tokens for chat in chats))
    key.unshown_tools += sum(not chat.shows_tools for chat in chats)


def _is_reusable(path: Path, digest: str) -> bool:
    """A part with skipped records is not: `on_error` may have changed, and so may their files and lines."""
    part = read_part(path)
    return part is not None and part.record.digest == digest and not part.record.skipped
