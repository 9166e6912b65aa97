"""Options as typed dataclasses, from which flags, help, valid ranges and configuration files all come.

    @dataclass(frozen=True, kw_only=True)
    class VerifyOptions(Options):
        prefixes: tuple[str, ...] = argument("the corpora to check", metavar="PREFIX")
        vocab_size: PositiveInt | None = option(None, "refuse tokens beyond this")

    options = Parser(VerifyOptions, "verify").parse(["data/web", "--vocab-size", "50257"])

A field's type decides how it is read:

| Type | On the command line |
|---|---|
| `bool` | a switch; with the default None, its `off` flags make it False |
| `int`, `float`, `str`, `Path` | one word; `Annotated[int, Range(1)]` gives a number its valid range |
| `Literal["a", "b"]` | one of these words |
| `tuple[T, ...]` | one or more words |
| `tuple[T, T, T]` | that many words |
| `tuple[tuple[...], ...]` | a flag that may be repeated, with several words each time |
| another `Options` class | its flags, under a heading of their own (see `group`) |
"""

from megatron_ext.options.fields import REQUIRED, Options, argument, group, option
from megatron_ext.options.parser import Parser, to_words
from megatron_ext.options.values import (
    BatchSize,
    Limit,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ProcessCount,
    Range,
    RankCount,
)

__all__ = [
    "REQUIRED",
    "BatchSize",
    "Limit",
    "NonNegativeFloat",
    "NonNegativeInt",
    "Options",
    "Parser",
    "PositiveFloat",
    "PositiveInt",
    "ProcessCount",
    "Range",
    "RankCount",
    "argument",
    "group",
    "option",
    "to_words",
]
