"""Joining the tasks' parts into the finished pairs, and the receipt that says what they were made from."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_ext.corpus.reader import Corpus
from megatron_ext.corpus.writer import CorpusWriter
from megatron_ext.errors import CorpusError
from megatron_ext.files import read_record, record_text, write_atomically
from megatron_ext.preprocess import parts, readers
from megatron_ext.preprocess.job import Job
from megatron_ext.preprocess.tasks import Tasks, finished_parts, receipt_path

VERSION = 1


@dataclass(frozen=True)
class Summary:
    """One finished pair."""

    prefix: str
    documents: int
    tokens: int
    empty_documents: int
    skipped_lines: int


def _made_from(job: Job, tasks: Tasks) -> dict[str, Any]:
    stamps = {piece.path: piece.stamp for pieces in tasks.values() for piece in pieces}
    return {**job.settings, "inputs": [{"path": path, "stamp": stamp} for path, stamp in stamps.items()]}


def _outputs(job: Job, prefix: str) -> list[str]:
    return [f"{prefix}_{key}_document" for key in job.options.json_keys]


def _fingerprints(job: Job, prefix: str) -> list[str | None]:
    pairs = [Corpus(output).pair for output in _outputs(job, prefix)]
    return [pair.fingerprint + pair.sidecar.bin_checksum if pair.sidecar else None for pair in pairs]


def read_receipt(prefix: str) -> dict[str, Any]:
    return read_record(prefix + ".receipt.json", "receipt", VERSION, CorpusError, ("outputs", "fingerprints"))


def already_joined(job: Job, tasks: Tasks, prefix: str) -> list[Summary] | None:
    try:
        receipt = read_receipt(prefix)
        intact = _fingerprints(job, prefix) == receipt["fingerprints"]
        summaries = [
            Summary(path, **each) for path, each in zip(_outputs(job, prefix), receipt["outputs"], strict=True)
        ]
    except (ValueError, TypeError):
        return None
    same = all(receipt.get(key) == value for key, value in _made_from(job, tasks).items())
    return summaries if intact and same and (job.options.on_error == "skip" or not summaries[0].skipped_lines) else None


def join(job: Job, tasks: Tasks, prefix: str) -> list[Summary]:
    digests = {task: finished_parts(job, task, pieces) for task, pieces in tasks.items()}
    if missing := [task for task, found in digests.items() if found is None]:
        raise CorpusError(
            f"{len(missing)} of {len(tasks)} tasks are not done with these inputs and options, "
            f"first task {missing[0]}. Run their shares, or run without --task and --join to do what is missing."
        )
    options, listing = job.options, job.folder / "skipped.jsonl"
    empty, skipped = [0] * len(options.json_keys), 0
    lines: dict[str, tuple[int, int]] = {}
    with ExitStack() as stack:
        about: dict[str, Any] = {
            "dtype": options.dtype,
            "eod_token": options.eod_token,
            "tokenizer": job.tokenizer.describe(),
        }
        writers = [stack.enter_context(CorpusWriter(output, **about)) for output in _outputs(job, prefix)]
        with listing.open("w", encoding="utf-8") as report:
            for task, chunk, digest in ((t, c, d) for t, found in digests.items() for c, d in enumerate(found or ())):
                part = parts.read_part(job.part_path(task, chunk))
                if part is None or part[0]["digest"] != digest:
                    receipt_path(job, task).unlink()
                    raise CorpusError(f"{job.part_path(task, chunk)} is damaged. Run again without --join to redo it.")
                for writer, arrays in zip(writers, parts.arrays_of(*part, options.dtype), strict=True):
                    writer.extend_tokens(arrays.tokens)
                    writer.extend_index(arrays.lengths, arrays.counts)
                empty = [before + count for before, count in zip(empty, part[0]["empty"], strict=True)]
                for path, start, number, reason in part[0]["skipped"]:
                    lines[path] = readers.lines_before(path, start, lines.get(path, (0, 0)))
                    print(json.dumps({"file": path, "line": lines[path][1] + number, "reason": reason}), file=report)
                    skipped += 1
        for key, writer in zip(options.json_keys, writers, strict=True):
            if not writer.documents:
                cause = f"all lines were skipped or empty; {listing} says why" if skipped else "the inputs have no text"
                raise CorpusError(f"there is no document for the key {key!r}: {cause}.")
        Path(prefix + ".receipt.json").unlink(missing_ok=True)
    if skipped:
        listing.replace(prefix + ".skipped.jsonl")
    else:
        Path(prefix + ".skipped.jsonl").unlink(missing_ok=True)
    summaries = [Summary(w.prefix, w.documents, w.tokens, n, skipped) for w, n in zip(writers, empty, strict=True)]
    fields = {
        "outputs": [{key: value for key, value in asdict(each).items() if key != "prefix"} for each in summaries],
        "fingerprints": _fingerprints(job, prefix),
    }
    write_atomically(
        Path(prefix + ".receipt.json"), record_text("receipt", VERSION, {**_made_from(job, tasks), **fields})
    )
    shutil.rmtree(job.folder)
    return summaries
