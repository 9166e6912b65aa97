"""fastokens for tokenizers that split off each digit and then continue as GPT-2 does, such as SmolLM2's.

fastokens is quick only with GPT-2's splitting alone, so the digit step is taken out and done in two other ways:

- The ASCII digits become added tokens, since those too cut a text into pieces that are split on their own.
- The few texts with other numerals, such as "²", are cut around them before they are encoded.
"""

import functools
import re
import string
import unicodedata

import msgspec
import numpy as np

from megatron_ext.preprocess.tokenize.base import Encoded
from megatron_ext.preprocess.tokenize.engines import FastEngine, ReferenceEngine
from megatron_ext.preprocess.tokenize.outline import AddedToken, Outline, Step

_STEPS = [Step("Digits", individual_digits=True), Step("ByteLevel", add_prefix_space=False)]

# A tokenizer that does nothing but the digit step.
_ONLY_DIGITS = b"""{"version": "1.0", "added_tokens": [],
    "pre_tokenizer": {"type": "Digits", "individual_digits": true},
    "model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}"""


def applies_to(outline: Outline) -> bool:
    """Whether `DigitEngine` gives this tokenizer's ids."""
    if outline.normalizer or not outline.pre_tokenizer or outline.pre_tokenizer.pretokenizers != _STEPS:
        return False
    if outline.post_processor and outline.post_processor.type != "ByteLevel":
        return False  # it would add its tokens to each piece of a text
    for token in outline.added_tokens:
        if token.normalized or token.single_word or token.lstrip or token.rstrip or not token.content.isascii():
            return False
    return all(digit in outline.model.vocab for digit in string.digits)


class DigitEngine(FastEngine):
    """fastokens on a tokenizer for which `applies_to` holds."""

    def __init__(self, tokenizer_json: bytes, special_tokens: bool, split_special_tokens: bool) -> None:
        super().__init__(_without_digit_step(tokenizer_json), special_tokens, split_special_tokens)
        self._only_digits = ReferenceEngine(_ONLY_DIGITS, special_tokens=False)
        self._is_numeral = functools.cache(self._reference_splits_off)
        self._possible_numerals = _possible_numerals()

    def encode(self, texts: list[str]) -> Encoded:
        pieces: list[str] = []
        first_pieces = []
        for text in texts:
            first_pieces.append(len(pieces))
            pieces += self._cut(text)
        encoded = super().encode(pieces)
        return Encoded(encoded.ids, np.add.reduceat(encoded.lengths, first_pieces))

    def _cut(self, text: str) -> list[str]:
        if text.isascii():
            return [text]
        pieces = []
        start = 0
        for match in self._possible_numerals.finditer(text):
            if self._is_numeral(match[0]):
                pieces += [text[start : match.start()], match[0]]
                start = match.end()
        return [*pieces, text[start:]]

    def _reference_splits_off(self, character: str) -> bool:
        """The reference's version of Unicode says what a numeral is, and it need not be Python's."""
        return len(self._only_digits.encode([f"a{character}a"]).ids) > 1


def _without_digit_step(tokenizer_json: bytes) -> bytes:
    fields = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
    vocab = msgspec.json.decode(fields["model"], type=_Vocabulary).vocab
    _, byte_level = msgspec.json.decode(fields["pre_tokenizer"])["pretokenizers"]
    added_tokens = msgspec.json.decode(fields.get("added_tokens", b"[]"))
    added_tokens += [AddedToken(vocab[digit], digit) for digit in string.digits]
    return msgspec.json.encode({**fields, "pre_tokenizer": byte_level, "added_tokens": added_tokens})


class _Vocabulary(msgspec.Struct):
    vocab: dict[str, int]


def _possible_numerals() -> re.Pattern[str]:
    """Matches each character beyond ASCII that some version of Unicode may call a numeral."""
    numeral_or_unassigned = ("Nd", "Nl", "No", "Cn")
    first_plane = map(chr, range(0x80, 0x10000))
    characters = "".join(each for each in first_plane if unicodedata.category(each) in numeral_or_unassigned)
    # One range for all other planes: `re` would try each of many in turn, for every character.
    return re.compile(f"[{characters}\U00010000-\U0010ffff]")
