"""Comparing and combining the records of the tokenizers that corpora and models were made with."""

from collections.abc import Iterable

from megatron_ext.corpus.sidecar import TokenizerRecord


def includes(larger: TokenizerRecord, smaller: TokenizerRecord) -> bool:
    """Whether each id of `smaller` means the same in `larger`, which may add tokens."""
    if smaller["digest"] in (larger["digest"], larger.get("extends")):
        return True
    added = smaller.get("added_tokens", [])
    has_same_base = larger.get("base_digest", larger["digest"]) == smaller.get("base_digest", smaller["digest"])
    return has_same_base and larger.get("added_tokens", [])[: len(added)] == added


def same_ids(first: TokenizerRecord, second: TokenizerRecord) -> bool:
    """Whether they have one vocabulary, apart from tokens that one of them adds."""
    return includes(first, second) or includes(second, first)


def largest(records: Iterable[TokenizerRecord]) -> TokenizerRecord:
    return max(records, key=lambda record: (record["vocab_size"], "extends" in record))


def combined(records: list[TokenizerRecord], end_tokens: Iterable[int | None] = ()) -> TokenizerRecord:
    """The largest, with the chat formats and stop tokens of all, and with `end_tokens` among those."""
    result = largest(records).copy()
    stop_tokens = {token for record in records for token in record.get("stop_tokens", ())}
    if stop_tokens := stop_tokens | {token for token in end_tokens if token is not None}:
        result["stop_tokens"] = sorted(stop_tokens)
    formats = [each for record in records for each in record.get("chat_formats", ())]
    if formats:
        result["chat_formats"] = [each for place, each in enumerate(formats) if each not in formats[:place]]
    return result


def after(earlier: TokenizerRecord | None, later: TokenizerRecord | None) -> TokenizerRecord | None:
    """For weights that were trained on both in turn. A later chat format replaces an earlier one."""
    if not earlier or not later or not same_ids(earlier, later):
        return later or earlier
    result = combined([later, earlier])
    if "chat_formats" in later:
        result["chat_formats"] = later["chat_formats"]
    return result
