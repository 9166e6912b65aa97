"""The list of work-arounds, and the means to write and apply one."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from megatron_ext.errors import ConfigError
from megatron_ext.mcore import NEWEST, OLDEST, RELEASE, SUPPORTED, VERSION

T = TypeVar("T")
Patch: TypeAlias = Callable[[], None]


@dataclass(frozen=True)
class Workaround:
    """A patch, and the versions that need it.

    Attributes:
        patch: Changes Megatron for the rest of the process.
        newest: The last version that has the fault. (0, 20) covers every 0.20.x, and (0, 20, 0) only the first.
        oldest: The first version that may have it.
    """

    patch: Patch
    newest: tuple[int, ...]
    oldest: tuple[int, int]

    @property
    def name(self) -> str:
        """The name of its function."""
        return self.patch.__name__

    @property
    def fault(self) -> str:
        """What goes wrong without it."""
        return str(self.patch.__doc__).splitlines()[0]


WORKAROUNDS: list[Workaround] = []
applied: set[str] = set()
"""The names of those that `apply` passes over. A test adds a name beforehand to go without that one."""


def up_to(*newest: int, since: tuple[int, int] = OLDEST) -> Callable[[Patch], Patch]:
    """A decorator that lists a patch for the versions up to `newest`. Patches are applied in the order listed."""

    def register(patch: Patch) -> Patch:
        WORKAROUNDS.append(Workaround(patch, newest, since))
        return patch

    return register


def in_force() -> list[Workaround]:
    """The work-arounds that the Megatron in use needs."""
    return [each for each in WORKAROUNDS if each.oldest <= VERSION and each.newest >= RELEASE[: len(each.newest)]]


def check_version() -> None:
    """Refuse a Megatron whose faults we do not know."""
    if not OLDEST <= VERSION <= NEWEST:
        raise ConfigError(f"megatron-core {VERSION[0]}.{VERSION[1]} is installed; megatron_ext supports {SUPPORTED}.")


def apply() -> None:
    """Patch Megatron. A second call does nothing."""
    check_version()
    for workaround in in_force():
        if workaround.name not in applied:
            applied.add(workaround.name)
            workaround.patch()


def wrap(owner: object, name: str) -> Callable[[Callable[..., object]], None]:
    """A decorator that replaces `owner.name` by the function below it, which is given the original first."""

    def install(replacement: Callable[..., object]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original, updated=())  # the original may be a class, whose attributes must not be copied
        def wrapped(*args: Any, **kwargs: Any) -> object:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    return install
