"""megatron-ext preprocess"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from megatron_ext.buckets.urls import is_url
from megatron_ext.corpus.prefixes import output_prefix
from megatron_ext.errors import ConfigError
from megatron_ext.launch import slurm
from megatron_ext.launch.mounts import JobPaths
from megatron_ext.launch.slurm_options import SlurmOptions
from megatron_ext.messages import get_logger
from megatron_ext.options import REQUIRED, NonNegativeInt, Options, PositiveInt, group, option, to_words
from megatron_ext.options.fields import options_of
from megatron_ext.preprocess.build import build_corpus, count_shares
from megatron_ext.preprocess.join import SKIPPED_SUFFIX, Summary
from megatron_ext.preprocess.pool import tune_process
from megatron_ext.preprocess.read.base import MAX_DOCUMENT_BYTES, OnError, TextUnit
from megatron_ext.preprocess.read.formats import FORMAT_CHOICES
from megatron_ext.preprocess.read.inputs import list_files
from megatron_ext.preprocess.tokenize.base import Engine, TokenizerSpec
from megatron_ext.preprocess.tokenize.load import load_tokenizer

if TYPE_CHECKING:
    FormatName = str
else:
    FormatName = Literal[FORMAT_CHOICES]  # from the table, which a type checker cannot follow


@dataclass(frozen=True, kw_only=True)
class PreprocessOptions(Options):
    input: tuple[str, ...] = option(REQUIRED, "files, folders or globs, also in buckets", metavar="PATH", extend=True)
    output_prefix: str = option(REQUIRED, "writes PREFIX_KEY_document.bin and .idx for each key", metavar="PREFIX")
    tokenizer: str = option(REQUIRED, "a Hugging Face name, a folder, a tokenizer.json, a .model file, or 'bytes'")
    merge_file: str | None = option(None, "GPT-2's merges; --tokenizer is then its vocabulary file", metavar="PATH")
    engine: Engine = option("auto", "the library that runs a tokenizer.json; auto takes the faster")
    no_special_tokens: bool = option(False, "leave out what the tokenizer adds by itself, such as BOS")
    split_special_tokens: bool = option(False, "keep a special token that a text spells as ordinary text")
    append_eod: bool = option(False, "end each document with the EOS token")
    eod_token: NonNegativeInt | None = option(None, "the EOS token, in place of the tokenizer's own", metavar="ID")
    json_keys: tuple[str, ...] = option(
        ("text",), "the keys or columns that hold the text, a.b for a nested one; each gives a pair", metavar="KEY"
    )
    chat: bool = option(False, "records are conversations; take the loss only on the assistant's turns")
    chat_template: str | None = option(None, "a template in place of the tokenizer's", metavar="FILE", needs="chat")
    input_format: FormatName = option("auto", "the format of all inputs; auto detects each file's")
    text_unit: TextUnit = option("file", "what one document is in plain text")
    on_error: OnError = option("refuse", "stop at a bad line, or leave it out and list it in PREFIX.skipped.jsonl")
    max_document_bytes: PositiveInt = option(MAX_DOCUMENT_BYTES, "a larger document is a bad line", metavar="N")
    workers: PositiveInt | None = option(None, "the processes that tokenize, by default one a core", metavar="N")
    task: str | None = option(None, "do only share I, from 0, of N", metavar="I/N", one_of="stage")
    join: bool = option(False, "only join the finished shares", one_of="stage")
    rebuild: bool = option(False, "make the corpus again even if it is up to date")
    overwrite: bool = option(False, "replace a finished corpus of other inputs or options")
    shares: PositiveInt | None = option(
        None, "the size of the job array, by default one for each 4 GB and at most 256", metavar="N", needs="slurm"
    )
    dry_run: bool = option(False, "print the batch scripts, and submit nothing", needs="slurm")
    slurm_job: SlurmOptions = group(SlurmOptions, "Slurm")

    def share(self) -> tuple[int, int] | None:
        """`task` as two numbers."""
        if self.task is None:
            return None
        match = re.fullmatch(r"(\d+)/(\d+)", self.task)
        if not match:
            raise ConfigError(f"--task must be of the form I/N, such as 0/8, not {self.task!r}.")
        return int(match[1]), int(match[2])


OPTIONS = PreprocessOptions


def run(options: PreprocessOptions) -> None:
    options.check_combinations()
    if options.slurm_job.slurm:
        _submit(options)
        return
    tune_process()
    summaries = build_corpus(
        options.input,
        options.output_prefix,
        tokenizer=options.tokenizer,
        merge_file=options.merge_file,
        engine=options.engine,
        special_tokens=not options.no_special_tokens,
        split_special_tokens=options.split_special_tokens,
        append_eod=options.append_eod,
        eod_token=options.eod_token,
        json_keys=options.json_keys,
        input_format=options.input_format,
        text_unit=options.text_unit,
        on_error=options.on_error,
        max_document_bytes=options.max_document_bytes,
        workers=options.workers,
        task=options.share(),
        join=options.join,
        rebuild=options.rebuild,
        overwrite=options.overwrite,
        verbose=True,
        chat=options.chat,
        chat_template=options.chat_template,
    )
    if options.task:
        print(f"Share {options.task} is done. When all are, run again with --join in place of --task.")
    else:
        _print_summaries(summaries, options.output_prefix)


def _print_summaries(summaries: list[Summary], prefix: str) -> None:
    for each in summaries:
        print(
            f"{each.prefix}: {each.documents:,} documents, {each.tokens:,} tokens, "
            f"{each.empty_documents:,} empty documents left out, {each.skipped_lines:,} lines skipped"
        )
    if summaries[0].skipped_lines:
        with open(output_prefix(prefix) + SKIPPED_SUFFIX, encoding="utf-8") as listing:
            print(f"The skipped lines are listed in {listing.name}; the first is {listing.readline()}", end="")
    if len(summaries) > 1 and any(each.empty_documents for each in summaries):
        print("Empty documents were left out key by key, so document numbers may differ between the pairs.")


def _submit(options: PreprocessOptions) -> None:
    """Submit the shares as a job array, and the join as a job that waits for it."""
    if options.task or options.join:
        raise ConfigError("--slurm runs the shares and the join itself; leave out --task and --join.")
    prefix = output_prefix(options.output_prefix)
    files = list_files(options.input, get_logger(__name__).warning).files
    # A bad tokenizer is refused now, and one from the hub is fetched once and not by every share.
    load_tokenizer(TokenizerSpec(options.tokenizer, options.merge_file, engine=options.engine))
    words = ["preprocess", *to_words(options, leave_out={"shares", "dry_run", *options_of(SlurmOptions)})]
    paths = (*files, options.tokenizer, options.merge_file, options.chat_template)
    read = [Path(path) for path in paths if path and not is_url(path)]
    slurm_job = replace(options.slurm_job, cpus_per_task=options.slurm_job.cpus_per_task or options.workers)
    allocation = slurm_job.allocation("preprocess", Path(prefix + ".logs"), JobPaths(read, [Path(prefix).parent]))
    array_script = slurm.array_script(allocation, options.shares or count_shares(files), words)
    if options.dry_run:
        print(array_script)
        print(slurm.join_script(allocation, "ARRAY_JOB", words), end="")
        return
    array_job = slurm.submit(array_script, allocation)
    join_job = slurm.submit(slurm.join_script(allocation, array_job, words), allocation)
    print(f"Submitted the array {array_job} and the join {join_job}; their scripts and logs are in {allocation.logs}")
