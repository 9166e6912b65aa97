"""megatron-ext preprocess"""

import argparse
import os
import re
from pathlib import Path

from megatron_ext.cli import slurm_flags
from megatron_ext.errors import ConfigError, whole
from megatron_ext.launch import slurm
from megatron_ext.preprocess import inputs, options
from megatron_ext.preprocess.build import build_corpus
from megatron_ext.preprocess.join import Summary
from megatron_ext.preprocess.pool import tune_process
from megatron_ext.preprocess.tokenizers import ENGINES, TokenizerSpec

# The flags that are keywords of build_corpus under the same name.
_SETTINGS = """tokenizer merge_file engine append_eod eod_token json_keys input_format text_unit on_error
    max_document_bytes workers"""


def _share(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form i/n, such as 0/8")
    return int(match[1]), int(match[2])


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", nargs="+", action="extend", required=True, metavar="PATH", help="files, folders or globs")
    add("--output-prefix", required=True, metavar="P", help="writes P_KEY_document.bin and .idx")
    add("--tokenizer", required=True, help="a Hugging Face name, a folder, a tokenizer.json, a .model file, or 'bytes'")
    add("--merge-file", help="GPT-2's merges; --tokenizer is then its vocabulary file")
    add("--engine", choices=ENGINES, default="auto", help="the library that runs a tokenizer.json")
    add("--no-special-tokens", action="store_true", help="leave out what the tokenizer adds by itself, such as BOS")
    add("--append-eod", action="store_true", help="end each document with the tokenizer's end token")
    add("--eod-token", type=int, metavar="ID", help="the end token, if the tokenizer names none")
    add("--json-keys", nargs="+", default=["text"], metavar="KEY", help="one pair for each key; a.b for a nested one")
    add("--input-format", choices=inputs.FORMATS, default="auto")
    add("--text-unit", choices=options.TEXT_UNITS, default="file", help="what one document is in plain text")
    add("--on-error", choices=options.ON_ERROR, default="refuse", help="what to do with a bad line")
    add("--max-document-bytes", type=int, default=options.MAX_DOCUMENT_BYTES, metavar="N")
    add("--workers", type=int, help="default: all cores")
    add("--task", type=_share, metavar="I/N", help="do only share I, from 0, of N")
    add("--join", action="store_true", help="only join finished shares")
    add("--shares", type=int, help="with --slurm: the size of the job array (default: one for each 4 GB, up to 256)")
    add("--dry-run", action="store_true", help="with --slurm: print the batch scripts, and submit nothing")
    slurm_flags.configure(parser, gpus=False)


def run(args: argparse.Namespace) -> None:
    if slurm_flags.wanted(args):
        _submit(args)
        return
    if args.shares is not None or args.dry_run:
        raise ConfigError("--shares and --dry-run need --slurm.")
    tune_process()
    settings = {name: getattr(args, name) for name in (*_SETTINGS.split(), "task", "join")}
    summaries = build_corpus(
        args.input, args.output_prefix, special_tokens=not args.no_special_tokens, verbose=True, **settings
    )
    if args.task:
        print(f"Share {args.task[0]}/{args.task[1]} is done. When all are, run again with --join in place of --task.")
    print_summaries(summaries, args.output_prefix)


def print_summaries(summaries: list[Summary], prefix: str) -> None:
    for each in summaries:
        print(
            f"{each.prefix}: {each.documents:,} documents, {each.tokens:,} tokens, "
            f"{each.empty_documents:,} empty documents left out, {each.skipped_lines:,} lines skipped"
        )
    if summaries and summaries[0].skipped_lines:
        with open(os.path.expanduser(prefix) + ".skipped.jsonl", encoding="utf-8") as listing:
            print(f"The skipped lines are listed in {listing.name}; the first is {listing.readline()}", end="")
    if len(summaries) > 1 and any(each.empty_documents for each in summaries):
        print("Empty documents were left out key by key, so document numbers may differ between the pairs.")


def _submit(args: argparse.Namespace) -> None:
    if args.task or args.join:
        raise ConfigError("--slurm runs the shares and the join itself; leave out --task and --join.")
    size = sum(Path(path).stat().st_size for path in inputs.list_files(args.input, print))
    TokenizerSpec(args.tokenizer, args.merge_file, engine=args.engine).load()  # refuse now; and fetch it only once
    shares = min(256, size // 4_000_000_000 + 1) if args.shares is None else whole("--shares", args.shares)
    words = ["preprocess", *(f"--input={name}" for name in args.input), f"--output-prefix={args.output_prefix}"]
    for name in (*_SETTINGS.split(), "no_special_tokens"):
        flag, value = "--" + name.replace("_", "-"), getattr(args, name)
        if value is not None and value is not False:
            words += [flag] if value is True else [flag, *value] if isinstance(value, list) else [f"{flag}={value}"]
    args.cpus_per_task = args.cpus_per_task or (args.workers and str(args.workers))
    allocation = slurm_flags.allocation(args, "preprocess", Path(args.output_prefix + ".logs").absolute())
    array = slurm.array_script(allocation, shares, words)
    if args.dry_run:
        print(array, slurm.join_script(allocation, "ARRAY_JOB", words), sep="\n", end="")
        return
    first = slurm.submit(array, allocation)
    second = slurm.submit(slurm.join_script(allocation, first, words), allocation)
    print(f"Submitted the array {first} and the join {second}; their scripts and logs are in {allocation.logs}")
