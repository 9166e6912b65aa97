"""megatron-ext merge"""

import argparse
import os
from pathlib import Path

from megatron_ext.corpus.format import DTYPE_CODES
from megatron_ext.corpus.merge import merge
from megatron_ext.corpus.reader import Corpus
from megatron_ext.errors import ConfigError, CorpusError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefixes", nargs="*", metavar="PREFIX", help="corpora, or folders of them")
    parser.add_argument("--input", nargs="+", default=[], metavar="PREFIX", help="the same, under Megatron's name")
    parser.add_argument("--output-prefix", required=True, help="writes OUTPUT_PREFIX.bin and .idx")
    parser.add_argument("--dtype", choices=DTYPE_CODES, help="default: one that holds every input")


def _in_folder(folder: str) -> list[str]:
    """By name. Half of a pair is listed too, so that opening it names the missing half."""
    found = {str(path.absolute())[:-4] for path in Path(folder).iterdir() if path.suffix in (".bin", ".idx")}
    if not (prefixes := sorted(found)):
        raise CorpusError(f"there is no corpus in {folder}.")
    return prefixes


def run(args: argparse.Namespace) -> None:
    if not (names := [*args.prefixes, *args.input]):
        raise ConfigError("name the corpora to merge.")
    prefixes = [each for name in names for each in (_in_folder(name) if os.path.isdir(name) else [name])]
    merged = merge([Corpus(prefix) for prefix in prefixes], args.output_prefix, args.dtype)
    print(f"{merged.prefix}: {len(merged):,} documents, {merged.num_tokens:,} tokens, {merged.dtype}")
