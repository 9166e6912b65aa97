"""An input is a file or an object in a bucket. Only this module tells them apart."""

import fnmatch
import glob
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

from megatron_ext.buckets import objects
from megatron_ext.buckets.client import StoredObject
from megatron_ext.buckets.urls import address_of, is_url

_WILDCARD = re.compile(r"[*?[]")

_found: dict[str, StoredObject] = {}  # a listing tells sizes and versions, which saves a request for each


def open_input(path: str) -> io.BufferedReader:
    return objects.open_object(_object_at(path)) if is_url(path) else open(path, "rb")


def size_of(path: str) -> int:
    return _object_at(path).size if is_url(path) else os.path.getsize(path)


def stamp_of(path: str) -> str:
    """A text that changes whenever the input does."""
    _found.pop(path, None)
    return stamp_when_found(path)


def stamp_when_found(path: str) -> str:
    """As `stamp_of`, but that of an object may be from its listing."""
    if is_url(path):
        stored = _object_at(path)
        return f"{stored.size}:{stored.etag}"
    status = os.stat(path)
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def is_regular(path: str) -> bool:
    return is_url(path) or os.path.isfile(path)


def absolute(path: str) -> str:
    return str(address_of(path)) if is_url(path) else os.path.abspath(path)


def resolved(path: str) -> str:
    """The same for all names of one input."""
    return path if is_url(path) else os.path.realpath(path)


def names_one(name: str) -> bool:
    """Whether this is one input, and no folder or glob."""
    if not is_url(name):
        return os.path.exists(name) and not os.path.isdir(name)
    url = absolute(name)
    if url.endswith("/"):
        return False
    (stored,) = objects.find(url)
    if stored and stored.size:  # an empty one may stand for a folder
        _found[url] = stored
        return True
    return False


def files_of(name: str, walk: Callable[[str], list[str]]) -> Iterator[tuple[str, bool]]:
    """The files in a folder or a glob, each with whether the glob matches it itself, and not just its folder."""
    if is_url(name):
        yield from _objects_of(absolute(name))
        return
    for match in [name] if os.path.isdir(name) else sorted(glob.glob(name, recursive=True)):
        if os.path.isdir(match):
            yield from ((path, False) for path in walk(match))
        else:
            yield match, True


def _objects_of(url: str) -> Iterator[tuple[str, bool]]:
    address = address_of(url)
    pattern = PurePosixPath(address.key).parts
    fixed = next((place for place, part in enumerate(pattern) if _WILDCARD.search(part)), len(pattern))
    listed = objects.list_below(str(address._replace(key="/".join(pattern[:fixed]))))
    folders = {os.path.dirname(stored.url) for stored in listed}
    for stored in listed:
        parts = PurePosixPath(address_of(stored.url).key).parts
        is_marker = not stored.size and (stored.url in folders or len(parts) == fixed)
        if is_marker or any(part.startswith(".") for part in parts[fixed:]):
            continue
        if any(_matches(parts[:depth], pattern) for depth in range(fixed, len(parts) + 1)):
            _found[stored.url] = stored
            yield stored.url, _matches(parts, pattern)


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _object_at(url: str) -> StoredObject:
    if url not in _found:
        _found[url] = objects.require(url)
    return _found[url]
