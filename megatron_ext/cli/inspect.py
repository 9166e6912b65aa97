"""megatron-ext inspect"""

import argparse
import json
from typing import Any

import numpy as np

from megatron_ext.cli import decoding
from megatron_ext.corpus.pair import CHUNK
from megatron_ext.corpus.reader import Corpus
from megatron_ext.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefix", metavar="PREFIX")
    parser.add_argument(
        "--documents", nargs="+", type=int, default=[], metavar="N", help="show these, decoded if possible"
    )
    decoding.configure(parser)


def _lengths(corpus: Corpus) -> dict[str, Any]:
    """The extremes, and a histogram with a bin for each power of two."""
    bins, shortest, longest = np.zeros(64, np.int64), corpus.num_tokens, 0
    for start in range(0, len(corpus), CHUNK):
        lengths = corpus.pair.spans(np.arange(start, min(start + CHUNK, len(corpus))))[1]
        bins += np.bincount(np.frexp(lengths)[1], minlength=64)
        shortest, longest = min(shortest, int(lengths.min())), max(longest, int(lengths.max()))
    used = range(shortest.bit_length(), longest.bit_length() + 1)
    histogram = [{"from": (1 << n) // 2, "to": (1 << n) - 1, "documents": int(bins[n])} for n in used]
    return {
        "shortest": shortest,
        "longest": longest,
        "mean": corpus.num_tokens / max(1, len(corpus)),
        "histogram": histogram,
    }


def _document(corpus: Corpus, number: int, args: argparse.Namespace) -> dict[str, Any]:
    try:
        tokens = corpus[number]
    except IndexError as error:
        raise ConfigError(str(error)) from None
    text = decoding.decode(corpus, tokens, args) if decoding.can_decode(corpus, args) else None
    return {"document": number, "tokens": tokens.tolist(), "text": text}


def run(args: argparse.Namespace) -> None:
    corpus = Corpus(args.prefix)
    header = corpus.pair.header
    facts = {
        "prefix": corpus.prefix,
        "format": header.dialect,
        "dtype": header.dtype.name,
        "documents": header.documents,
        "sequences": header.sequences,
        "tokens": header.tokens,
        "tokenizer": corpus.tokenizer and corpus.tokenizer["name"],
        "eod_token": corpus.eod_token,
    }
    lengths, shown = _lengths(corpus), [_document(corpus, number, args) for number in args.documents]
    if args.json:
        print(json.dumps({**facts, "lengths": lengths, "shown": shown}))
        return
    for name, value in facts.items():
        print(f"{name:<10} {'not recorded' if value is None else decoding.printable(str(value))}")
    print(f"lengths    {lengths['shortest']} to {lengths['longest']}, mean {lengths['mean']:.1f}")
    most = max(1, *(each["documents"] for each in lengths["histogram"]))
    for each in lengths["histogram"]:
        print(
            f"{each['from']:>10} to {each['to']:<9} {each['documents']:>12} {'#' * -(-40 * each['documents'] // most)}"
        )
    for each in shown:
        print(f"\n--- document {each['document']}, {len(each['tokens'])} tokens")
        print(each["tokens"] if each["text"] is None else decoding.printable(each["text"]))
