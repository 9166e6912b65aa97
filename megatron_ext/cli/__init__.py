"""The `megatron-ext` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from megatron_ext import __version__
from megatron_ext.errors import Error, TrainingError
from megatron_ext.options import Parser
from megatron_ext.signals import FAILED, REFUSED

COMMANDS = {
    "demo": "preprocess, train, stop and resume a small GPT on CPU ranks",
    "preprocess": "tokenize text files into a corpus",
    "verify": "check corpora in full",
    "inspect": "show a corpus's counts, lengths and documents",
    "merge": "join corpora, or convert one to Megatron's format",
    "plan": "show what a run will do, without running it",
    "trace": "show a step's documents, or a document's steps",
    "launch": "start a script on this node, on several, or through Slurm",
    "pretrain": "the built-in GPT recipe; start it with `launch`",
    "report": "draw a run's metrics",
    "doctor": "show versions, devices and known problems",
}


def parser_for(command: str) -> argparse.ArgumentParser:
    module = importlib.import_module(f"{__name__}.{command}")
    if hasattr(module, "OPTIONS"):
        return Parser(module.OPTIONS, f"megatron-ext {command}", COMMANDS[command])
    parser = argparse.ArgumentParser(f"megatron-ext {command}", description=COMMANDS[command], allow_abbrev=False)
    importlib.import_module(f"{__name__}.{command}").configure(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] not in COMMANDS:
        parser = argparse.ArgumentParser("megatron-ext", description="Tools for pretraining with Megatron-Core.")
        parser.add_argument("--version", action="version", version=__version__)
        commands = parser.add_subparsers(required=True, metavar="COMMAND")
        for name, summary in COMMANDS.items():
            commands.add_parser(name, help=summary)
        parser.parse_args(words)
    if words[0] == "preprocess":
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # it has no use for NumPy's threads, and without any it can fork
    return guarded(lambda: importlib.import_module(f"{__name__}.{words[0]}").run(parse(words[0], words[1:])))


def parse(command: str, words: Sequence[str]) -> Any:
    """A command's options."""
    parser = parser_for(command)
    return parser.parse(words) if isinstance(parser, Parser) else parser.parse_args(words)


def status_of(error: BaseException) -> int:
    return REFUSED if isinstance(error, Error) and not isinstance(error, TrainingError) else FAILED


def guarded(work: Callable[[], int | None]) -> int:
    """Run `work`, and turn the errors that users can act on into one line and an exit status."""
    try:
        status = work() or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (Error, OSError) as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return status_of(error)
    except KeyboardInterrupt:
        return 130
