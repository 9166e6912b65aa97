"""megatron-ext inspect"""

import json
import math
from dataclasses import dataclass

import msgspec
import numpy as np

from megatron_ext.cli.decoding import DecodingOptions, can_decode, decode, printable
from megatron_ext.corpus.lengths import Lengths, document_lengths
from megatron_ext.corpus.reader import Corpus
from megatron_ext.corpus.verify import counted_tokens
from megatron_ext.errors import ConfigError
from megatron_ext.options import Options, argument, group, option

_LONGEST_BAR = 40


@dataclass(frozen=True, kw_only=True)
class InspectOptions(Options):
    prefix: str = argument("the corpus: the path of its .bin and .idx without the ending", metavar="PREFIX")
    documents: tuple[int, ...] = option((), "show the documents with these numbers, decoded if possible", metavar="N")
    decoding: DecodingOptions = group(DecodingOptions, "Output")


OPTIONS = InspectOptions


class _Document(msgspec.Struct, omit_defaults=True):
    """A document to show, as `--json` prints it."""

    document: int
    tokens: list[int]
    text: str | None
    loss_mask: list[int] | None = None
    with_loss: list[str] | None = None
    """The stretches of the text that the mask lets count."""


def run(options: InspectOptions) -> None:
    corpus = Corpus(options.prefix)
    facts = _facts(corpus)
    lengths = document_lengths(corpus.pair)
    documents = [_document(corpus, number, options.decoding) for number in options.documents]
    if options.decoding.json:
        print(json.dumps(msgspec.to_builtins({**facts, "lengths": lengths, "shown": documents})))
        return
    for name, value in facts.items():
        if value is None:
            value = "not recorded"
        print(f"{name:<10} {printable(str(value))}")
    _print_lengths(lengths)
    for document in documents:
        _print_document(document)


def _facts(corpus: Corpus) -> dict[str, str | int | None]:
    header = corpus.pair.header
    return {
        "prefix": corpus.prefix,
        "format": header.dialect,
        "dtype": header.dtype.name,
        "documents": header.documents,
        "sequences": header.sequences,
        "tokens": header.tokens,
        **({"with_loss": counted_tokens(corpus.pair)} if corpus.has_loss_mask else {}),
        "tokenizer": corpus.tokenizer["name"] if corpus.tokenizer else None,
        "eod_token": corpus.eod_token,
    }


def _document(corpus: Corpus, number: int, options: DecodingOptions) -> _Document:
    try:
        tokens = corpus[number]
    except IndexError as error:
        raise ConfigError(str(error)) from None
    text = None
    if can_decode(corpus, options):
        text = decode(corpus, tokens, options)
    document = _Document(number, tokens.tolist(), text)
    if corpus.has_loss_mask:
        mask = corpus.loss_mask(number)
        document.loss_mask = mask.astype(int).tolist()
        if text is not None:
            edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
            document.with_loss = [decode(corpus, tokens[start:stop], options) for start, stop in edges]
    return document


def _print_lengths(lengths: Lengths) -> None:
    print(f"lengths    {lengths.shortest} to {lengths.longest}, mean {lengths.mean:.1f}")
    fullest = max(1, *(row.documents for row in lengths.histogram))
    for row in lengths.histogram:
        bar = "#" * math.ceil(_LONGEST_BAR * row.documents / fullest)
        print(f"{row.shortest:>10} to {row.longest:<9} {row.documents:>12} {bar}")


def _print_document(document: _Document) -> None:
    print(f"\n--- document {document.document}, {len(document.tokens)} tokens")
    if document.text is None:
        print(document.tokens)
    else:
        print(printable(document.text))
    for stretch in document.with_loss or ():
        print(f"--- with loss: {printable(stretch)}")
    if document.text is None and document.loss_mask:
        print(f"--- loss mask: {document.loss_mask}")
