"""Replacing functions that Megatron and torch have bound to names of their own."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

_PACKAGES = ("megatron.", "torch.distributed")


def replace_everywhere(stand_in_for: Callable[[Any], Any]) -> None:
    """Offer each function of their modules and classes to `stand_in_for`, which returns None to keep it."""
    for owner in _owners():
        for name, value in list(vars(owner).items()):
            is_static = type(value) is staticmethod
            function = value.__func__ if is_static else value
            if type(function) is type(_owners) and (stand_in := stand_in_for(function)):
                setattr(owner, name, staticmethod(stand_in) if is_static else stand_in)


def _owners() -> Iterator[object]:
    for name, module in list(sys.modules.items()):
        if module and name.startswith(_PACKAGES):
            yield module
            for value in list(vars(module).values()):
                if issubclass(type(value), type) and value.__module__ == name:
                    yield value
