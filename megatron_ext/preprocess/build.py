"""`build_corpus`: the whole preprocessing job."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from megatron_ext.corpus import prefixes
from megatron_ext.errors import ConfigError, CorpusError, whole
from megatron_ext.files import StrPath, locked
from megatron_ext.messages import get_logger
from megatron_ext.preprocess import earlier
from megatron_ext.preprocess.join import Summary, join_parts
from megatron_ext.preprocess.pool import Pool
from megatron_ext.preprocess.read import chunks
from megatron_ext.preprocess.read.base import MAX_DOCUMENT_BYTES, ReadOptions
from megatron_ext.preprocess.read.formats import FORMATS
from megatron_ext.preprocess.read.inputs import list_files
from megatron_ext.preprocess.read.places import size_of
from megatron_ext.preprocess.tasks import message_level, run_tasks
from megatron_ext.preprocess.tokenize.base import TokenizerSpec
from megatron_ext.preprocess.tokenize.chat import ChatEncoder
from megatron_ext.preprocess.tokenize.documents import DocumentEncoder
from megatron_ext.preprocess.tokenize.load import load_tokenizer
from megatron_ext.preprocess.worker import Preprocessor

_log = get_logger(__name__)

_BYTES_PER_SHARE = 4_000_000_000
_MOST_SHARES = 256


def build_corpus(
    inputs: StrPath | Sequence[StrPath],
    output_prefix: StrPath,
    *,
    tokenizer: StrPath,
    append_eod: bool = False,
    json_keys: str | Sequence[str] = ("text",),
    workers: int | None = None,
    on_error: str = "refuse",
    merge_file: StrPath | None = None,
    eod_token: int | None = None,
    special_tokens: bool = True,
    split_special_tokens: bool = False,
    engine: str = "auto",
    input_format: str = "auto",
    text_unit: str = "file",
    max_document_bytes: int = MAX_DOCUMENT_BYTES,
    task: tuple[int, int] | None = None,
    join: bool = False,
    rebuild: bool = False,
    overwrite: bool = False,
    verbose: bool = False,
    chat: bool = False,
    chat_template: StrPath | None = None,
) -> list[Summary]:
    """Tokenize text files into a corpus. Called again, it does only what is missing.

    Args:
        inputs: Files, folders or globs, also at s3://, gs:// or az://. They keep their order, and the files of a
            folder or glob are sorted by path.
        output_prefix: For each key, the job writes OUTPUT_PREFIX_KEY_document.bin and .idx.
        tokenizer: A Hugging Face name, a folder, a tokenizer.json, a SentencePiece .model file, or "bytes".
        append_eod: End each document with the EOS token.
        json_keys: The keys or columns that hold the text; "a.b" for a nested one. Each gives a pair of its own.
        workers: The number of processes. By default, one for each core. The output does not depend on it.
        on_error: "refuse" stops at a bad record. "skip" leaves it out, and lists it in OUTPUT_PREFIX.skipped.jsonl.
        merge_file: GPT-2's merges. `tokenizer` is then its vocabulary file.
        eod_token: The id of the EOS token, in place of the one that the tokenizer names.
        special_tokens: Keep the tokens that the tokenizer adds by itself, such as BOS.
        split_special_tokens: Where a text spells a special token, such as <|endoftext|>, encode that as ordinary text.
        engine: The library that runs a tokenizer.json: "fastokens", "tokenizers", or "auto" for the faster.
        input_format: The format of all inputs, such as "jsonl" or "text". With "auto", each file's is detected.
        text_unit: What one document is in plain text: a "file", a "paragraph" or a "line".
        max_document_bytes: A larger record is a bad one.
        task: `(i, n)` does only share i, from 0, of n, so that n machines can work at once.
        join: Only join the finished shares.
        rebuild: Make the corpus again even if it is up to date.
        overwrite: Replace a finished corpus that was made from other inputs or with other options.
        verbose: Show messages and a progress bar on standard error.
        chat: Each record is a conversation: "messages", "conversations", "prompt" and "completion", or Alpaca's fields.
            It goes through the tokenizer's chat template into OUTPUT_PREFIX_messages_document, with a loss mask for the
            assistant's turns. `json_keys` may name another list of messages, or a prompt's parts and a completion.
        chat_template: A file with the template to use in place of the tokenizer's.

    Returns:
        A summary for each key. With `task`, an empty list.
    """
    workers = whole("workers", _available_cores() if workers is None else workers)
    _check_share(task, join)
    prefix = prefixes.output_prefix(output_prefix)
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    if isinstance(json_keys, str):
        json_keys = [json_keys]
    if chat_template and not chat:
        raise ConfigError("chat_template needs chat=True.")
    if chat and tuple(json_keys) == ("text",):
        json_keys = ["messages"]
    reading = ReadOptions(
        chat=bool(chat),
        json_keys=tuple(json_keys),
        input_format=input_format,
        text_unit=text_unit,
        max_document_bytes=max_document_bytes,
        on_error=on_error,
    )
    spec = TokenizerSpec(
        name=os.fspath(tokenizer),
        merge_file=os.fspath(merge_file) if merge_file else None,
        special_tokens=bool(special_tokens) and not chat,
        split_special_tokens=bool(split_special_tokens),
        engine=engine,
    )

    log = partial(_log.log, message_level(verbose))
    warn = _log.warning if verbose else partial(warnings.warn, stacklevel=3)
    files, left_out = list_files([os.fspath(name) for name in inputs], warn)
    if not files:
        raise ConfigError("inputs is empty. Name at least one file, folder or glob.")
    encoder: DocumentEncoder
    if chat:
        template_file = os.fspath(chat_template) if chat_template else None
        encoder = ChatEncoder(load_tokenizer(spec), bool(append_eod), eod_token, template_file)
    else:
        encoder = DocumentEncoder(load_tokenizer(spec), bool(append_eod), eod_token)
    preprocessor = Preprocessor(prefix, reading, encoder, chunks.chunk_bytes(files))
    tasks = chunks.plan_tasks(files, input_format, preprocessor.chunk_bytes)
    _check_options_apply(reading, tasks)
    log(_describe(files, encoder))
    for warning in encoder.warnings():
        _log.warning(warning)

    preprocessor.folder.parent.mkdir(parents=True, exist_ok=True)
    busy = CorpusError(f"another job is writing {prefix}. Wait for it, or use another prefix.")
    with locked(Path(prefix + ".lock"), busy, shared=bool(task)), Pool(preprocessor.handle, workers) as pool:
        earlier.check_replaceable(preprocessor, files)
        summaries = earlier.up_to_date(preprocessor, tasks, left_out, bool(task), overwrite, rebuild)
        if summaries:
            log("The corpus is up to date with its inputs and options")
            return [] if task else summaries
        preprocessor.folder.mkdir(exist_ok=True)
        if task:
            share, shares = task
            with locked(preprocessor.folder / f"share-{share}-of-{shares}.lock", busy):
                run_tasks(preprocessor, tasks[share::shares], pool, verbose)
            return []
        try:
            earlier.check_unfinished_work(preprocessor, tasks)
            if not join:
                run_tasks(preprocessor, tasks, pool, verbose)
            return join_parts(preprocessor, tasks, pool)
        finally:
            with suppress(OSError):
                preprocessor.folder.rmdir()  # only if a failure has left it empty


def count_shares(files: list[str]) -> int:
    """How many machines these inputs are worth."""
    size = sum(map(size_of, files))
    return min(_MOST_SHARES, size // _BYTES_PER_SHARE + 1)


def _available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _check_share(task: tuple[int, int] | None, join: bool) -> None:
    if not task:
        return
    is_pair = isinstance(task, tuple | list) and len(task) == 2
    if join or not is_pair or not 0 <= task[0] < task[1]:
        raise ConfigError(f"a share is (i, n) with i from 0 to n - 1, and the join is a step of its own; got {task!r}.")


def _check_options_apply(options: ReadOptions, tasks: list[chunks.Task]) -> None:
    """Keys mean nothing for plain text, and `text_unit` means nothing for all else."""
    text_files = [each.path for task in tasks for each in task.ranges if not FORMATS[each.format].has_keys]
    if text_files and options.json_keys != ("text",):
        raise ConfigError(
            f"{text_files[0]} is read as plain text, which has no keys. Leave out the file or --json-keys, "
            "or set --input-format."
        )
    if not text_files and options.text_unit != "file":
        raise ConfigError("text_unit applies to plain text, and no input is read as such. Set input_format to 'text'.")


def _describe(files: list[str], encoder: DocumentEncoder) -> str:
    ending = "no EOS token is appended"
    if encoder.append_eod and encoder.eod_token is not None:
        ending = f"EOS token {encoder.tokenizer.show(encoder.eod_token)}"
    vocabulary = f"{encoder.tokenizer.vocab_size:,} tokens in the vocabulary"
    return f"{len(files):,} input files, first {files[0]}; {vocabulary}; {ending}"
