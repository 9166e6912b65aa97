"""`build_corpus`: the whole preprocessing job."""

import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from megatron_ext.corpus.format import dtype_for
from megatron_ext.errors import ConfigError, CorpusError, whole
from megatron_ext.files import StrPath, locked
from megatron_ext.preprocess import inputs as input_files
from megatron_ext.preprocess.job import Job
from megatron_ext.preprocess.join import Summary, already_joined
from megatron_ext.preprocess.join import join as join_parts
from megatron_ext.preprocess.options import MAX_DOCUMENT_BYTES, Options
from megatron_ext.preprocess.tasks import run_tasks
from megatron_ext.preprocess.tokenizers import Tokenizer, TokenizerSpec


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
    engine: str = "auto",
    input_format: str = "auto",
    text_unit: str = "file",
    max_document_bytes: int = MAX_DOCUMENT_BYTES,
    task: tuple[int, int] | None = None,
    join: bool = False,
    verbose: bool = False,
) -> list[Summary]:
    """Write OUTPUT_PREFIX_KEY_document.bin and .idx for each key, and return a summary of each.

    `task=(i, n)` does only share i of n and returns no summaries; `join=True` only joins finished shares.
    """

    def say(message: str) -> None:
        if verbose:
            print(message, file=sys.stderr, flush=True)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = whole("workers", cores if workers is None else workers)
    if task and (join or not isinstance(task, tuple | list) or len(task) != 2 or not 0 <= task[0] < task[1]):
        raise ConfigError(f"a share is (i, n) with i from 0 to n - 1, and the join is a step of its own; got {task!r}.")
    if not os.path.basename(output_prefix):
        raise ConfigError(f"the output prefix {output_prefix} needs a name after the folder.")
    names = [os.fspath(name) for name in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    files = input_files.list_files(names, say if verbose else partial(warnings.warn, stacklevel=3))
    prefix = os.path.abspath(os.path.expanduser(output_prefix))
    spec = TokenizerSpec(os.fspath(tokenizer), os.fspath(merge_file) if merge_file else None, special_tokens, engine)
    loaded = spec.load()
    options = Options(
        json_keys=(json_keys,) if isinstance(json_keys, str) else tuple(json_keys),
        append_eod=append_eod,
        eod_token=_end_token(loaded, eod_token, append_eod),
        dtype=dtype_for(loaded.vocab_size),
        input_format=input_format,
        text_unit=text_unit,
        max_document_bytes=max_document_bytes,
        on_error=on_error,
    )
    job = Job(Path(prefix + ".parts"), options, loaded.spec, loaded.files_digest, input_files.chunk_bytes(files))
    job.tokenizer = loaded
    tasks = dict(enumerate(input_files.plan_tasks(files, input_format, job.chunk_bytes)))
    _check_text_options(
        options, [piece.path for pieces in tasks.values() for piece in pieces if piece.format == "text"]
    )
    ending = f"end token {options.eod_token}" if append_eod else "no end token is appended"
    say(f"{len(files):,} input files, first {files[0]}; {loaded.vocab_size:,} tokens in the vocabulary; {ending}")

    job.folder.parent.mkdir(parents=True, exist_ok=True)
    busy = CorpusError(f"another job is writing {prefix}. Wait for it, or use another prefix.")
    with ExitStack() as stack:
        stack.enter_context(locked(Path(prefix + ".lock"), busy, shared=bool(task)))
        if summaries := already_joined(job, tasks, prefix):
            say("The corpus is up to date with its inputs and options")
            return [] if task else summaries
        job.folder.mkdir(exist_ok=True)
        if task:
            stack.enter_context(locked(job.folder / f"share-{task[0]}-of-{task[1]}.lock", busy))
            run_tasks(job, dict(list(tasks.items())[task[0] :: task[1]]), workers, say, verbose)
            return []
        stack.callback(_remove_if_empty, job.folder)
        if not join:
            run_tasks(job, tasks, workers, say, verbose)
        return join_parts(job, tasks, prefix)


def _check_text_options(options: Options, text_files: list[str]) -> None:
    if text_files and options.json_keys != ("text",):
        raise ConfigError(
            f"{text_files[0]} is read as plain text, which has no keys. Leave out the file or --json-keys, "
            "or set --input-format."
        )
    if not text_files and options.text_unit != "file":
        raise ConfigError("text_unit applies to plain text, and no input is read as such. Set input_format to 'text'.")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _end_token(tokenizer: Tokenizer, given: int | None, needed: bool) -> int | None:
    token = tokenizer.eod_token if given is None else whole("eod_token", given, 0)
    if token is None and needed:
        raise ConfigError(
            f"the tokenizer {tokenizer.spec.name} does not name one end token. Give its id with --eod-token."
        )
    if token is not None and not 0 <= token < tokenizer.vocab_size:
        raise ConfigError(f"the end token {token} is beyond the tokenizer's {tokenizer.vocab_size} tokens.")
    return token
