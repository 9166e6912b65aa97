"""Joining the tasks' parts into the finished pairs."""

import itertools
import json
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import msgspec
import numpy as np

from megatron_ext.corpus.reader import Corpus
from megatron_ext.corpus.shared_writer import SharedWriter
from megatron_ext.errors import CorpusError
from megatron_ext.files import naming
from megatron_ext.messages import get_logger
from megatron_ext.preprocess.parts import read_record
from megatron_ext.preprocess.pool import Pool, batch_size
from megatron_ext.preprocess.read.chunks import SkippedRecord, Task
from megatron_ext.preprocess.read.lines import LineCounter
from megatron_ext.preprocess.receipts import CorpusReceipt, InputFile, OutputCounts, TaskReceipt
from megatron_ext.preprocess.tokenize.chat import ChatEncoder
from megatron_ext.preprocess.worker import (
    CopiedTokens,
    CopyRequest,
    CopyResult,
    DeleteRequest,
    PlacedPart,
    Preprocessor,
    Request,
    Result,
)

_log = get_logger(__name__)

RECEIPT_SUFFIX = ".receipt.json"
SKIPPED_SUFFIX = ".skipped.jsonl"

_PARTS_WORTH_A_WORKER = 32
_WORK_FILE = re.compile(r"task-\d{6,}(\.json|-\d{6,}\.part|[-.].*\.partial)|share-\d+-of-\d+\.lock|skipped\.jsonl")


@dataclass(frozen=True)
class Summary:
    """One finished pair.

    Attributes:
        prefix: What `Corpus` and `--data-path` take.
        documents: The documents in it.
        tokens: The tokens in it, EOS tokens included.
        empty_documents: The documents that were left out because they had no tokens.
        skipped_lines: The bad records that were left out under `on_error="skip"`.
        spelled_special_tokens: The special tokens in it that come from the texts, which spell them.
    """

    prefix: str
    documents: int
    tokens: int
    empty_documents: int
    skipped_lines: int
    spelled_special_tokens: int = 0


def join_parts(preprocessor: Preprocessor, tasks: list[Task], pool: Pool[Request, Result]) -> list[Summary]:
    """Write a pair for each key, the list of skipped records and the receipt; then delete the parts."""
    receipts = _receipts_of_all(preprocessor, tasks)
    receipt_path = Path(preprocessor.prefix + RECEIPT_SUFFIX)
    new_listing = preprocessor.folder / "skipped.jsonl"
    with ExitStack() as stack:
        writers = [stack.enter_context(_writer(preprocessor, prefix)) for prefix in preprocessor.output_prefixes]
        with naming(new_listing), new_listing.open("w", encoding="utf-8") as file:
            join = _Join(preprocessor, writers, _SkippedListing(file))
            outputs = join.run(receipts, pool)
        if isinstance(preprocessor.encoder, ChatEncoder):
            _finish_chats(preprocessor.encoder, join, writers[0])
        _check_not_empty(preprocessor, outputs, new_listing)
        receipt_path.unlink(missing_ok=True)  # before the new pairs appear, as the block ends

    listing = Path(preprocessor.prefix + SKIPPED_SUFFIX)
    if outputs[0].skipped_lines:
        new_listing.replace(listing)
    else:
        listing.unlink(missing_ok=True)
    receipt = CorpusReceipt(
        tokenizer=preprocessor.settings.tokenizer,
        options=preprocessor.settings.options,
        inputs=input_files(tasks),
        outputs=outputs,
        fingerprints=fingerprints(preprocessor),
    )
    receipt.write(receipt_path, durable=True)
    _delete_work(preprocessor.folder, pool)
    return summaries_of(preprocessor, outputs)


def _finish_chats(encoder: ChatEncoder, join: "_Join", writer: SharedWriter) -> None:
    """An export needs the template and the stop tokens."""
    record = encoder.tokenizer.describe()
    writer.record_tokenizer(record | {"chat_formats": [encoder.chat_format], "stop_tokens": sorted(join.stop_tokens)})
    if join.unshown_tools:
        _log.warning(
            f"{join.unshown_tools:,} conversations have tools, and the template does not show them. The model will "
            "know only of the tools that a message describes, in training as in use."
        )


def _delete_work(folder: Path, pool: Pool[Request, Result]) -> None:
    """Whatever else the user keeps in the folder stays."""
    paths = [path for path in folder.iterdir() if _WORK_FILE.fullmatch(path.name)]
    requests = [DeleteRequest(paths[first :: pool.size]) for first in range(min(pool.size, len(paths)))]
    list(pool.run(requests, 1))
    with suppress(OSError):
        folder.rmdir()


def _receipts_of_all(preprocessor: Preprocessor, tasks: list[Task]) -> dict[int, TaskReceipt]:
    receipts = {}
    missing = []
    for task in tasks:
        if receipt := preprocessor.valid_receipt(task):
            receipts[task.number] = receipt
        else:
            missing.append(task.number)
    if missing:
        raise CorpusError(
            f"{len(missing)} of {len(tasks)} tasks are not done with these inputs and options, "
            f"first task {missing[0]}. Run their shares, or run without --task and --join to do what is missing."
        )
    return receipts


def _writer(preprocessor: Preprocessor, prefix: str) -> SharedWriter:
    encoder = preprocessor.encoder
    return SharedWriter(
        prefix, dtype=encoder.dtype, eod_token=encoder.eod_token, tokenizer=encoder.tokenizer.describe()
    )


class _SkippedListing:
    """Writes a JSON line for each skipped record. They must come in the order of the inputs."""

    def __init__(self, file: TextIO) -> None:
        self.count = 0
        self._file = file
        self._counter: LineCounter | None = None

    def add(self, record: SkippedRecord) -> None:
        if self._counter is None or self._counter.path != record.path:
            self._counter = LineCounter(record.path)
        line = self._counter.lines_before(record.counted_from) + record.number
        print(json.dumps({"file": record.path, "line": line, "reason": record.reason}), file=self._file)
        self.count += 1


class _Join:
    """The workers copy the tokens, each part to its place. This process follows them with the index, in order."""

    def __init__(self, preprocessor: Preprocessor, writers: list[SharedWriter], skipped: _SkippedListing) -> None:
        self._preprocessor = preprocessor
        self._writers = writers
        self._skipped = skipped
        self._given_out: deque[CopyRequest] = deque()
        self._empty = [0] * len(writers)
        self._spelled = [0] * len(writers)
        self.stop_tokens: set[int] = set()
        self.unshown_tools = 0

    def run(self, receipts: dict[int, TaskReceipt], pool: Pool[Request, Result]) -> list[OutputCounts]:
        parts = sum(len(receipt.parts) for receipt in receipts.values())
        arrived: dict[int, CopyResult] = {}
        requests = self._requests(receipts, batch_size(parts, pool.size))
        for result in pool.run(requests, parts // _PARTS_WORTH_A_WORKER + 1):
            if isinstance(result, CopyResult):
                arrived[result.number] = result
            while self._given_out and self._given_out[0].number in arrived:
                request = self._given_out.popleft()
                for part, keys in zip(request.parts, arrived.pop(request.number).parts, strict=True):
                    self._add(part, keys)
        return [
            OutputCounts(
                documents=writer.documents,
                tokens=writer.tokens,
                empty_documents=self._empty[key],
                skipped_lines=self._skipped.count,
                spelled_special_tokens=self._spelled[key],
            )
            for key, writer in enumerate(self._writers)
        ]

    def _requests(self, receipts: dict[int, TaskReceipt], size: int) -> Iterator[CopyRequest]:
        parts = self._placed_parts(receipts)
        for number in itertools.count():
            request = CopyRequest(number, list(itertools.islice(parts, size)))
            if not request.parts:
                return
            self._given_out.append(request)
            yield request

    def _placed_parts(self, receipts: dict[int, TaskReceipt]) -> Iterator[PlacedPart]:
        for task, receipt in receipts.items():
            for chunk, digest in enumerate(receipt.parts):
                path = os.fspath(self._preprocessor.part_path(task, chunk))
                record = read_record(path)
                if record is None or record.digest != digest or len(record.shapes) != len(self._writers):
                    raise self._damaged(task, path)
                shapes = zip(self._writers, record.shapes, strict=True)
                targets = [writer.reserve(tokens, record.masked) for writer, (tokens, _, _) in shapes]
                yield PlacedPart(task, path, record, targets)

    def _add(self, part: PlacedPart, keys: list[CopiedTokens] | None) -> None:
        if keys is None:
            raise self._damaged(part.task, part.path)
        for key, copied in enumerate(keys):
            tokens, _, _ = part.record.shapes[key]
            self._writers[key].take_written(tokens, copied.largest)
            self._writers[key].extend_index(
                np.frombuffer(copied.sequence_lengths, "<i4"), np.frombuffer(copied.sequence_counts, "<i4")
            )
            self._empty[key] += part.record.empty[key]
            self._spelled[key] += copied.spelled
        self.stop_tokens.update(part.record.stop_tokens)
        self.unshown_tools += part.record.unshown_tools
        for record in part.record.skipped:
            self._skipped.add(record)

    def _damaged(self, task: int, path: str) -> CorpusError:
        self._preprocessor.receipt_path(task).unlink()
        return CorpusError(f"{path} is damaged. Run again without --join to redo it.")


def _check_not_empty(preprocessor: Preprocessor, outputs: list[OutputCounts], listing: Path) -> None:
    for key, counts in zip(preprocessor.reading.outputs, outputs, strict=True):
        if counts.documents:
            continue
        cause = "the inputs have no text"
        if counts.skipped_lines:
            cause = f"all lines were skipped or empty; {listing} says why"
        raise CorpusError(f"there is no document for the key {key!r}: {cause}.")


def input_files(tasks: list[Task]) -> list[InputFile]:
    """The inputs as a receipt lists them."""
    return [InputFile(each.path, each.stamp) for task in tasks for each in task.ranges if each.start == 0]


def fingerprints(preprocessor: Preprocessor) -> list[str | None]:
    """For each pair, what tells it from any other. None for one that has lost its sidecar."""
    pairs = [Corpus(prefix).pair for prefix in preprocessor.output_prefixes]
    return [pair.fingerprint + pair.sidecar.bin_checksum if pair.sidecar else None for pair in pairs]


def summaries_of(preprocessor: Preprocessor, outputs: list[OutputCounts]) -> list[Summary]:
    """Also warns of the special tokens that the texts spell."""
    summaries = [
        Summary(prefix, **msgspec.structs.asdict(counts))
        for prefix, counts in zip(preprocessor.output_prefixes, outputs, strict=True)
    ]
    for each in summaries:
        if each.spelled_special_tokens:
            _log.warning(preprocessor.encoder.spelled_warning(each.prefix, each.spelled_special_tokens))
    return summaries
