"""Declaring options: the base class, and the functions that describe a field."""

import dataclasses
import functools
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from megatron_ext.errors import ConfigError
from megatron_ext.options.values import ValueType

T = TypeVar("T")

REQUIRED: Any = dataclasses.MISSING
"""In place of a default: the option must be given."""


@dataclass(frozen=True)
class Declaration:
    """What `option` or `argument` was told about a field."""

    help: str
    metavar: str | tuple[str, ...] | None = None
    flag: str | None = None
    aliases: tuple[str, ...] = ()
    shorthands: Mapping[str, str] = field(default_factory=dict)
    needs: str | None = None
    one_of: str | None = None
    nargs: str | int | None = None
    const: str | None = None
    extend: bool = False
    off: tuple[str, ...] = ()
    positional: bool = False


def option(
    default: T,
    help: str,
    *,
    metavar: str | tuple[str, ...] | None = None,
    flag: str | None = None,
    aliases: tuple[str, ...] = (),
    shorthands: Mapping[str, str] | None = None,
    needs: str | None = None,
    one_of: str | None = None,
    nargs: str | int | None = None,
    const: str | None = None,
    extend: bool = False,
    off: tuple[str, ...] = (),
) -> T:
    """Declare a field that has a flag.

    Args:
        default: The value without the flag, or `REQUIRED`. A switch whose default is True is turned off by its flag.
        help: What the option does. The help adds the default and the valid range by itself.
        metavar: What the help calls the value.
        flag: The flag, where it is not the field's name with dashes.
        aliases: Other spellings of the flag.
        shorthands: Switches that stand for one value of this option, as in {"--use-rope": "rope"}.
        needs: The field without which this one has no effect. See `Options.check_combinations`.
        one_of: A name that alternatives share. At most one may be set, and a flag replaces a file's choice.
        nargs: argparse's `nargs`, where the type does not tell it.
        const: The value of the bare flag, with `nargs="?"`.
        extend: A list's flag may be repeated, and each use adds to it.
        off: For a switch whose default is None, the flags that make it False.
    """
    declaration = Declaration(help, metavar, flag, aliases, shorthands or {}, needs, one_of, nargs, const, extend, off)
    return field(default=default, metadata={"option": declaration})


def argument(help: str, *, default: T = REQUIRED, metavar: str | None = None, nargs: str | None = None) -> T:
    """Declare a positional argument. With a `default`, it may be left out."""
    declaration = Declaration(help, metavar, nargs=nargs, positional=True)
    return field(default=default, metadata={"option": declaration})


def group(kind: type[T], title: str) -> T:
    """Declare a field that holds further options. Their flags stand under `title` in the help."""
    return field(default_factory=kind, metadata={"title": title})


@dataclass(frozen=True)
class Option:
    """One option of an `Options` class, or of a group in it."""

    name: str
    type: ValueType
    default: object
    declared: Declaration
    title: str | None
    """The heading of its group."""

    @property
    def flag(self) -> str:
        """The flag, or for a positional argument what the help calls it."""
        if self.declared.positional:
            return str(self.declared.metavar or self.name)
        return self.declared.flag or "--" + self.name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of all options classes."""

    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The names of the options that the command line or a file gave, even if only their default."""

    @classmethod
    def why_not(cls, flags: Sequence[str]) -> str | None:
        """A message on flags that are unknown or have a bad value, where a class has more to say than that."""
        return next(filter(None, (kind.why_not(flags) for kind in _groups(cls))), None)

    @classmethod
    def advice_on_unknown_flags(cls) -> list[str]:
        """What to say where `why_not` has nothing."""
        return [line for kind in _groups(cls) for line in kind.advice_on_unknown_flags()]

    @classmethod
    def rarely_used(cls) -> set[str]:
        """The names of the options that only --help-all shows."""
        return {name for kind in _groups(cls) for name in kind.rarely_used()}

    @classmethod
    def from_values(cls, values: Mapping[str, object]) -> Self:
        """From the values of some options by name, whichever group they are in."""
        fields: dict[str, Any] = {}
        for name, member in _members(cls).items():
            if not isinstance(member, Option):
                fields[name] = member.kind.from_values(values)
            elif name in values:
                fields[name] = values[name]
        return cls(**fields, given=frozenset(values.keys() & options_of(cls).keys()))

    def items(self) -> Iterator[tuple[Option, object]]:
        """Every option with its value, those of the groups included."""
        for name, member in _members(type(self)).items():
            if isinstance(member, Option):
                yield member, getattr(self, name)
            else:
                yield from getattr(self, name).items()

    def values(self) -> dict[str, Any]:
        """The values that are not None, by name."""
        return {each.name: value for each, value in self.items() if value is not None}

    def changed(self) -> dict[str, Option]:
        """The options whose values are not their defaults, by name."""
        return {each.name: each for each, value in self.items() if value != each.default}

    def check_combinations(self) -> None:
        """Refuse an option without the one that it needs, and two alternatives together."""
        changed = self.changed()
        chosen: dict[str, Option] = {}
        for each in changed.values():
            needs = each.declared.needs
            if needs and needs not in changed:
                raise ConfigError(f"{each.flag} needs {options_of(type(self))[needs].flag}.")
            if each.declared.one_of:
                first = chosen.setdefault(each.declared.one_of, each)
                if first is not each:
                    raise ConfigError(f"{first.flag} and {each.flag} cannot both be given.")


@dataclass(frozen=True)
class _Group:
    kind: type[Options]
    title: str


def _members(kind: type) -> dict[str, Option | _Group]:
    return _cached_members(kind)  # to mypy, a dataclass's class is not hashable


@functools.cache
def _cached_members(kind: type) -> dict[str, Option | _Group]:
    annotations = typing.get_type_hints(kind, include_extras=True)
    members: dict[str, Option | _Group] = {}
    for each in dataclasses.fields(kind):
        annotation = annotations[each.name]
        if "option" in each.metadata:
            members[each.name] = Option(
                each.name, ValueType.of(annotation), each.default, each.metadata["option"], None
            )
        elif "title" in each.metadata:
            members[each.name] = _Group(typing.cast(type[Options], each.default_factory), each.metadata["title"])
    return members


def _groups(kind: type[Options]) -> list[type[Options]]:
    return [member.kind for member in _members(kind).values() if not isinstance(member, Option)]


def options_of(kind: type[Options]) -> dict[str, Option]:
    """The options of a class by name, those of its groups included."""
    found: list[Option] = []
    for member in _members(kind).values():
        if isinstance(member, Option):
            found.append(member)
        else:
            inner = options_of(member.kind).values()
            found += [dataclasses.replace(each, title=each.title or member.title) for each in inner]
    by_name = {each.name: each for each in found}
    if len(by_name) < len(found):
        raise TypeError(f"two options of {kind.__name__} have the same name.")
    return by_name
