"""Units, and durations that carry theirs: "500 steps", "2M samples", "10B tokens", "1.5 epochs"."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, Self, TypeAlias, get_args

from megatron_ext.errors import ConfigError

Unit: TypeAlias = Literal["steps", "samples", "tokens", "epochs"]
UNITS: tuple[Unit, ...] = get_args(Unit)

GIB = 1 << 30

_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_NUMBER = re.compile(
    r"(?P<digits>\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*(?P<suffix>[KMBT]?)", re.IGNORECASE | re.ASCII
)
_DURATION = re.compile(r"(?P<number>.+?)\s*(?P<singular>step|sample|token|epoch)s?")
_WRITTEN_OUT_BELOW = 10_000


def divide_up(total: int, part: int) -> int:
    """Whole-number division that rounds up."""
    return -(-total // part)


def round_up(total: int, multiple: int) -> int:
    """The smallest multiple of `multiple` that is at least `total`."""
    return divide_up(total, multiple) * multiple


def parse_number(text: str, what: str) -> Fraction:
    """Read "250B" or "1.5e6" exactly. `what` names the setting in an error."""
    match = _NUMBER.fullmatch(text.strip())
    if not match:
        raise ConfigError(f"{what}: {text!r} is not a number such as 500, 2.5M or 10B.")
    return Fraction(match["digits"].replace("_", "")) * _SUFFIXES[match["suffix"].upper()]


def abbreviate(count: float) -> str:
    """Write 2_500_000 as "2.5M"."""
    if count >= _WRITTEN_OUT_BELOW:
        for suffix, size in reversed(_SUFFIXES.items()):
            if count >= size:
                return f"{count / size:.4g}{suffix}"
    return f"{count:.0f}"


@dataclass(frozen=True)
class Duration:
    """A length of training.

    Attributes:
        amount: How many of the unit. It is a whole number, except for epochs.
        unit: What is counted.
    """

    amount: Fraction
    unit: Unit

    @classmethod
    def parse(cls, text: object, what: str, units: tuple[Unit, ...] = ("samples", "tokens")) -> Self:
        """Read a duration in one of `units`. `what` names the setting in an error."""
        match = None
        if isinstance(text, str):
            match = _DURATION.fullmatch(text.strip())
        units_by_singular = {unit.removesuffix("s"): unit for unit in units}
        if not match or match["singular"] not in units_by_singular:
            raise ConfigError(
                f'{what} needs a number and a unit ({", ".join(units)}), as in "2M samples"; got {text!r}.'
            )
        amount = parse_number(match["number"], what)
        unit = units_by_singular[match["singular"]]
        if unit != "epochs" and amount.denominator != 1:
            raise ConfigError(f"{what}: {text!r} is not a whole number of {unit}.")
        return cls(amount, unit)

    @property
    def needs_seq_length(self) -> bool:
        """Whether the number of samples depends on their length."""
        return self.unit != "samples" and self.amount != 0

    def samples(self, seq_length: int | None) -> int:
        """A duration in samples or tokens, as samples. Tokens round down, as in Megatron."""
        if not self.needs_seq_length:
            return int(self.amount)
        if seq_length is None:
            raise ConfigError(f'"{self}" needs a sequence length. Pass seq_length, or count in samples.')
        return int(self.amount) // seq_length

    def __str__(self) -> str:
        if self.amount.denominator == 1:
            return f"{self.amount} {self.unit}"
        return f"{float(self.amount)} {self.unit}"


def counts_tokens(duration: str) -> bool:
    """Whether a duration is an amount of text, and not a number of steps or samples."""
    return Duration.parse(duration, "a duration", UNITS).unit in ("tokens", "epochs")
