"""The types that options have, and reading a value of such a type from words."""

import math
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from megatron_ext import limits
from megatron_ext.errors import ConfigError

Text: TypeAlias = "str | Sequence[Text]"
"""A value as the user wrote it: a word, a list of words, or a list of such lists."""

LARGEST_INT = 2**63 - 1


@dataclass(frozen=True)
class Range:
    """The values that a number may take. `above` and `below` leave the bound itself out.

    Infinity is in a range only if it is `unbounded`, as for a limit that can be lifted.
    """

    least: float | None = None
    most: float | None = None
    above: float | None = None
    below: float | None = None
    unbounded: bool = False

    def __contains__(self, number: float) -> bool:
        return (
            (self.unbounded or math.isfinite(number))
            and (self.least is None or number >= self.least)
            and (self.most is None or number <= self.most)
            and (self.above is None or number > self.above)
            and (self.below is None or number < self.below)
        )

    def __str__(self) -> str:
        if self.least is not None and self.most is not None:
            return f"from {self.least:,} to {self.most:,}"
        bounds = {"of at least": self.least, "above": self.above, "of at most": self.most, "below": self.below}
        return " and ".join(f"{words} {bound:,}" for words, bound in bounds.items() if bound is not None)


PositiveInt = Annotated[int, Range(1)]
NonNegativeInt = Annotated[int, Range(0)]
PositiveFloat = Annotated[float, Range(above=0)]
NonNegativeFloat = Annotated[float, Range(0)]
Limit = Annotated[float, Range(above=0, unbounded=True)]
RankCount = Annotated[int, Range(1, limits.RANKS)]
ProcessCount = Annotated[int, Range(1, limits.PROCESSES)]
BatchSize = Annotated[int, Range(1, limits.BATCH_SIZE)]


@dataclass(frozen=True)
class ValueType:
    """An option's annotation, taken apart."""

    item: type
    """What each word becomes: bool, int, float, str or Path."""
    range: Range | None = None
    choices: tuple[str, ...] = ()
    words: int | Literal["+"] | None = None
    """How many words follow the flag. None is a single word that is no list."""
    repeated: bool = False
    """The value is a list with an entry for each use of the flag."""

    @classmethod
    def of(cls, annotation: object) -> "ValueType":
        origin = typing.get_origin(annotation)
        arguments = typing.get_args(annotation)
        if origin in (typing.Union, types.UnionType):
            (present,) = (each for each in arguments if each is not type(None))
            return cls.of(present)
        if origin is Annotated:
            return cls(arguments[0], range=arguments[1])
        if origin is Literal:
            return cls(str, choices=arguments)
        if origin is tuple:
            inner = cls.of(arguments[0])
            if inner.words is not None:
                return cls(inner.item, inner.range, inner.choices, inner.words, repeated=True)
            return cls(inner.item, inner.range, inner.choices, "+" if arguments[-1] is Ellipsis else len(arguments))
        if annotation in (bool, int, float, str, Path) and isinstance(annotation, type):
            return cls(annotation)
        raise TypeError(f"an option cannot have the type {annotation}.")

    @property
    def rule(self) -> str:
        """What one word must be, as in "a whole number of at least 1". Empty if any word will do."""
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        nouns: dict[type, str] = {bool: "true or false", int: "a whole number", float: "a number"}
        return f"{nouns.get(self.item, '')} {self.range or ''}".strip()

    def check(self, value: object, name: str) -> None:
        """Refuse a number from a program that a flag could not have given."""
        if self.item not in (int, float):
            return
        is_number = isinstance(value, Integral if self.item is int else Real) and not isinstance(value, bool)
        if not is_number or typing.cast(float, value) not in (self.range or Range()):
            raise ConfigError(f"{name} must be {self.rule}, not {value!r}.")

    def read(self, text: Text, name: str) -> object:
        """The value that `text` spells. Errors call it `name`."""
        if self.repeated:
            return tuple(self._read_words(each, name) for each in text)
        if self.words is not None:
            return self._read_words(text, name)
        return self._read_word(text, name)

    def _read_words(self, text: Text, name: str) -> tuple[object, ...]:
        if isinstance(self.words, int) and len(text) != self.words:
            raise ConfigError(f"{name} takes {self.words} values, not {len(text)}: {text!r:.200}.")
        return tuple(self._read_word(word, name) for word in text)

    def _read_word(self, word: Text, name: str) -> object:
        if not isinstance(word, str):
            raise ConfigError(f"{name} takes one value here, not the list {word!r:.200}.")
        try:
            return self._convert(word)
        except (ValueError, InvalidOperation):
            raise ConfigError(f"{name} must be {self.rule}, not {word!r:.200}.") from None

    def _convert(self, word: str) -> object:
        if self.item is bool:
            return _read_switch(word)
        if self.choices:
            return _read_choice(word, self.choices)
        if self.item not in (int, float):
            return self.item(word)
        number = _read_int(word) if self.item is int else _read_float(word)
        if number not in (self.range or Range()):
            raise ValueError(word)
        return number


def _read_switch(word: str) -> bool:
    if word.lower() in ("true", "yes", "on"):
        return True
    if word.lower() in ("false", "no", "off"):
        return False
    raise ValueError(word)


def _read_choice(word: str, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if choice.lower() == word.lower():
            return choice
    raise ValueError(word)


def _read_float(word: str) -> float:
    """Also ".inf", as YAML writes infinity."""
    return float(word.lower().replace(".inf", "inf"))


def _read_int(word: str) -> int:
    """Also "1e6", as people write large counts."""
    number = Decimal(word)
    if not -LARGEST_INT <= number <= 2 * LARGEST_INT + 1 or number != number.to_integral_value():
        raise ValueError(word)
    return int(number)
