"""What earlier jobs have left at a prefix: whether it is up to date, and whether it may be replaced."""

import os
from pathlib import Path

from megatron_ext.buckets.urls import is_url
from megatron_ext.corpus import sidecar
from megatron_ext.corpus.reader import Corpus
from megatron_ext.corpus.verify import check_checksums
from megatron_ext.errors import ConfigError, CorpusError
from megatron_ext.messages import get_logger
from megatron_ext.preprocess.join import (
    RECEIPT_SUFFIX,
    SKIPPED_SUFFIX,
    Summary,
    fingerprints,
    input_files,
    summaries_of,
)
from megatron_ext.preprocess.parts import read_part
from megatron_ext.preprocess.read.chunks import Task
from megatron_ext.preprocess.read.places import stamp_of
from megatron_ext.preprocess.receipts import CorpusReceipt, InputFile, TaskReceipt
from megatron_ext.preprocess.worker import Preprocessor

_log = get_logger(__name__)


def check_replaceable(preprocessor: Preprocessor, files: list[str]) -> None:
    """Refuse a job that would replace one of its inputs, or what a later release has finished."""
    listing = preprocessor.prefix + SKIPPED_SUFFIX
    if os.path.exists(listing) and any(os.path.samefile(listing, path) for path in files if not is_url(path)):
        raise ConfigError(f"{listing} is an input, and the job would replace it. Use another output prefix.")
    CorpusReceipt.read(Path(preprocessor.prefix + RECEIPT_SUFFIX))
    for prefix in preprocessor.output_prefixes:
        sidecar.refuse_later_version(prefix)


def check_unfinished_work(preprocessor: Preprocessor, tasks: list[Task]) -> None:
    """Refuse a later release's work that `tasks` have no use for, as the join would delete it unread."""
    receipts = {preprocessor.receipt_path(task.number): task for task in tasks}
    used: set[Path] = set()
    for path in preprocessor.folder.glob("task-*.json"):
        if path not in receipts:
            TaskReceipt.read(path)
        elif receipt := preprocessor.valid_receipt(receipts[path]):
            used.update(preprocessor.part_path(receipts[path].number, chunk) for chunk in range(len(receipt.parts)))
    for path in preprocessor.folder.glob("task-*.part"):
        if path not in used:
            read_part(path)


def up_to_date(
    preprocessor: Preprocessor, tasks: list[Task], left_out: set[str], is_share: bool, overwrite: bool, rebuild: bool
) -> list[Summary]:
    """The summaries of an earlier job, if its pairs are intact and this job would write the same. Otherwise none.

    Args:
        preprocessor: This job's settings.
        tasks: All its tasks.
        left_out: The files beside its inputs that it does not read. A corpus that has them stands, since a run may
            be training on it.
        is_share: Hundreds may ask at once, so a pair is read only if it was touched after the job.
        overwrite: Another corpus may be replaced, and is not refused.
        rebuild: The same corpus is to be made again.
    """
    path = Path(preprocessor.prefix + RECEIPT_SUFFIX)
    receipt = CorpusReceipt.read(path)
    if receipt is None:
        return _replace_other(preprocessor, "no receipt says what it was made from", overwrite)
    clutter = {each.path for each in receipt.inputs if each.path in left_out and each.stamp == stamp_of(each.path)}
    if difference := _difference(preprocessor, receipt, input_files(tasks), clutter):
        return _replace_other(preprocessor, difference, overwrite)
    try:
        if receipt.fingerprints != fingerprints(preprocessor):
            return _replace_other(preprocessor, "it is not what its receipt describes", overwrite)
        for prefix in preprocessor.output_prefixes:
            if not rebuild and (not is_share or _last_change(prefix) >= path.stat().st_mtime_ns):
                check_checksums(Corpus(prefix).pair)
    except CorpusError as error:
        _log.warning(f"{preprocessor.prefix} is made again: {error}")
        return []
    if rebuild:
        return []
    if clutter:
        _log.warning(
            f"{preprocessor.prefix} was also made from {len(clutter)} files that are now left out, such as "
            f"{min(clutter)}. It stays as it is. To make it without them, give --rebuild."
        )
    return summaries_of(preprocessor, receipt.outputs)


def _difference(
    preprocessor: Preprocessor, receipt: CorpusReceipt, inputs: list[InputFile], clutter: set[str]
) -> str | None:
    if receipt.settings != preprocessor.settings or len(receipt.outputs) != len(preprocessor.output_prefixes):
        return "it was made with another tokenizer or other options"
    if [each for each in receipt.inputs if each.path not in clutter] != inputs:
        return "its inputs were others, or have changed"
    if receipt.outputs[0].skipped_lines and preprocessor.reading.on_error != "skip":
        return "it was made by skipping bad lines"
    return None


def _last_change(prefix: str) -> int:
    return max(os.stat(prefix + suffix).st_ctime_ns for suffix in (".bin", ".idx"))


def _replace_other(preprocessor: Preprocessor, reason: str, overwrite: bool) -> list[Summary]:
    for prefix in preprocessor.output_prefixes:
        if not overwrite and os.path.exists(prefix + ".bin") and os.path.exists(prefix + ".idx"):
            raise ConfigError(
                f"{prefix} is a finished corpus, and {reason}. Use another output prefix, or replace it with "
                "--overwrite. A run that was trained on it could not resume then."
            )
    return []
