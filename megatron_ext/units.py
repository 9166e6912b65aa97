"""Durations that carry their unit: "500 steps", "2M samples", "10B tokens", "1.5 epochs"."""

import re
from dataclasses import dataclass
from fractions import Fraction

from megatron_ext.errors import ConfigError

_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_NUMBER = r"(\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*([KMBT]?)"


def parse_number(text: str, what: str) -> Fraction:
    """Read "250B" or "1.5e6" exactly."""
    match = re.fullmatch(_NUMBER, text.strip(), re.IGNORECASE | re.ASCII)
    if not match:
        raise ConfigError(f"{what}: {text!r} is not a number such as 500, 2.5M or 10B.")
    return Fraction(match[1].replace("_", "")) * _SUFFIXES[match[2].upper()]


def abbreviate(count: float) -> str:
    """Write 2_500_000 as "2.5M"."""
    for suffix, size in reversed(_SUFFIXES.items()):
        if suffix and count >= max(size, 10_000):
            return f"{count / size:.4g}{suffix}"
    return f"{count:.0f}"


@dataclass(frozen=True)
class Duration:
    amount: Fraction
    unit: str

    @classmethod
    def parse(cls, text: object, what: str, units: tuple[str, ...] = ("samples", "tokens")) -> "Duration":
        match = re.fullmatch(r"(.+?)\s*(step|sample|token|epoch)s?", text.strip()) if isinstance(text, str) else None
        if not match or match[2] + "s" not in units:
            raise ConfigError(
                f'{what} needs a number and a unit ({", ".join(units)}), as in "2M samples"; got {text!r}.'
            )
        duration = cls(parse_number(match[1], what), match[2] + "s")
        if duration.unit != "epochs" and duration.amount.denominator != 1:
            raise ConfigError(f"{what}: {text!r} is not a whole number of {duration.unit}.")
        return duration

    def samples(self, seq_length: int | None) -> int:
        """A duration in samples or tokens, as samples. Tokens round down, as in Megatron."""
        if self.unit == "samples" or not self.amount:
            return int(self.amount)
        if seq_length is None:
            raise ConfigError(f'"{self}" needs a sequence length. Pass seq_length, or count in samples.')
        return int(self.amount) // seq_length

    def __str__(self) -> str:
        return f"{self.amount if self.amount.denominator == 1 else float(self.amount)} {self.unit}"
