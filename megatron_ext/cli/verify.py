"""megatron-ext verify"""

from dataclasses import dataclass
from functools import partial

from megatron_ext.cli import guarded
from megatron_ext.corpus.reader import Corpus
from megatron_ext.corpus.verify import verify
from megatron_ext.options import Options, PositiveInt, argument, option


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(Options):
    prefixes: tuple[str, ...] = argument("the corpora to check", metavar="PREFIX")
    vocab_size: PositiveInt | None = option(
        None, "refuse tokens outside a vocabulary of this size, not of the size that the sidecar records", metavar="N"
    )


OPTIONS = VerifyOptions


def run(options: VerifyOptions) -> int:
    """Check every corpus, even after a damaged one, and return the worst exit status."""
    statuses = [guarded(partial(_check, prefix, options.vocab_size)) for prefix in options.prefixes]
    return max(statuses)


def _check(prefix: str, vocab_size: int | None) -> None:
    corpus = Corpus(prefix)
    verify(corpus.pair, vocab_size)
    checked = "index, tokens and checksums"
    if corpus.pair.sidecar is None:
        checked = "index and tokens; no sidecar, so no checksums"
    if corpus.has_loss_mask:
        checked = f"loss mask, {checked}"
    print(f"{prefix}: OK, {len(corpus):,} documents and {corpus.num_tokens:,} tokens ({checked})")
