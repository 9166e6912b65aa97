"""Tokenizers that split off each digit and then go on as GPT-2 does, such as SmolLM2's, on fastokens' quick path.

That path takes only GPT-2's splitting. But added tokens also cut a text into parts that are split on their own, so the
ASCII digits become added tokens, and the few texts with other numerals are cut before they are encoded.
"""

import functools
import re
import unicodedata
from typing import Any

import msgspec
import numpy as np

_SPLITTING = [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel", "add_prefix_space": False}]
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)


def without_digit_step(tokenizer_json: bytes) -> bytes | None:
    """The tokenizer.json that needs `NumeralCutter` in place of that step; None if the two could differ."""
    raw = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
    names = ("pre_tokenizer", "normalizer", "post_processor", "added_tokens")
    splitting, normalizer, ending, added = (msgspec.json.decode(raw.get(name, b"null")) or {} for name in names)
    steps = splitting.get("pretokenizers", [])
    if len(steps) != 2 or not all(
        wanted.items() <= step.items() for wanted, step in zip(_SPLITTING, steps, strict=True)
    ):
        return None
    plain = all(t["content"].isascii() and not t["normalized"] and _FLAGS.items() <= t.items() for t in added)
    vocab = msgspec.json.decode(raw["model"])["vocab"]
    if not plain or normalizer or ending.get("type", "ByteLevel") != "ByteLevel" or not set("0123456789") <= set(vocab):
        return None
    digits = [{"id": vocab[d], "content": d, "normalized": False, "special": False, **_FLAGS} for d in "0123456789"]
    return msgspec.json.encode({**raw, "pre_tokenizer": steps[1], "added_tokens": [*added, *digits]})


# It gives "a?a" three tokens if ? is a numeral, and else one.
PROBE = msgspec.json.encode(
    {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": _SPLITTING[0],
        "model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"},
    }
)


class NumeralCutter:
    """`probe` is the reference on `PROBE`: its version of Unicode, not Python's, says what a numeral is."""

    def __init__(self, probe: Any) -> None:
        self._is_numeral = functools.cache(lambda character: len(probe.encode(f"a{character}a").ids) > 1)
        kinds = ("Nd", "Nl", "No", "Cn")  # the last is unassigned
        possible = "".join(c for c in map(chr, range(0x80, 0x10000)) if unicodedata.category(c) in kinds)
        # One range for all beyond the first plane: `re` would try each of many in turn, for every character.
        self._candidates = re.compile(f"[{possible}\U00010000-\U0010ffff]")

    def cut(self, texts: list[str]) -> tuple[list[str], Any]:
        """The parts, and where each text's parts begin among them."""
        parts: list[str] = []
        firsts = []
        for text in texts:
            firsts.append(len(parts))
            start = 0
            for match in () if text.isascii() else self._candidates.finditer(text):
                if self._is_numeral(match[0]):
                    parts += (text[start : match.start()], match[0])
                    start = match.end()
            parts.append(text[start:])
        return parts, np.array([*firsts, len(parts)])
