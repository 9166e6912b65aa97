"""megatron-ext merge"""

from dataclasses import dataclass

from megatron_ext.corpus.format import DtypeName
from megatron_ext.corpus.merge import merge, open_corpora
from megatron_ext.errors import ConfigError
from megatron_ext.options import REQUIRED, Options, argument, option


@dataclass(frozen=True, kw_only=True)
class MergeOptions(Options):
    prefixes: tuple[str, ...] | None = argument(
        "the corpora to join, in order; a folder stands for all its corpora", default=None, metavar="PREFIX"
    )
    input: tuple[str, ...] = option((), "more corpora or folders, under Megatron's name for them", metavar="PREFIX")
    output_prefix: str = option(REQUIRED, "writes PREFIX.bin and PREFIX.idx", metavar="PREFIX")
    dtype: DtypeName | None = option(None, "the type of the written tokens (default: one that holds every input)")
    overwrite: bool = option(False, "replace a corpus that is there")


OPTIONS = MergeOptions


def run(options: MergeOptions) -> None:
    names = options.input
    if options.prefixes:
        names = options.prefixes + names
    if not names:
        raise ConfigError("name the corpora to merge.")
    merged = merge(open_corpora(names), options.output_prefix, options.dtype, options.overwrite)
    print(f"{merged.prefix}: {len(merged):,} documents, {merged.num_tokens:,} tokens, {merged.dtype}")
