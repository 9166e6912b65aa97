"""megatron-ext verify"""

import argparse
from functools import partial

from megatron_ext.cli import guarded
from megatron_ext.corpus.reader import Corpus
from megatron_ext.corpus.verify import verify
from megatron_ext.errors import whole


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefixes", nargs="+", metavar="PREFIX")
    parser.add_argument("--vocab-size", type=int, help="refuse tokens beyond it (default: the sidecar's)")


def run(args: argparse.Namespace) -> int:
    vocab_size = None if args.vocab_size is None else whole("--vocab-size", args.vocab_size)
    return max(guarded(partial(_check, prefix, vocab_size)) for prefix in args.prefixes)


def _check(prefix: str, vocab_size: int | None) -> None:
    corpus = Corpus(prefix)
    verify(corpus.pair, vocab_size)
    checked = "index, tokens and checksums" if corpus.pair.sidecar else "index and tokens; no sidecar, so no checksums"
    print(f"{prefix}: OK, {len(corpus):,} documents and {corpus.num_tokens:,} tokens ({checked})")
