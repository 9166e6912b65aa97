"""From what the user names to a stable list of files."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from megatron_ext.buckets.urls import is_url
from megatron_ext.errors import CorpusError
from megatron_ext.preprocess.read import clutter, delimited, places
from megatron_ext.preprocess.read.formats import has_data_ending
from megatron_ext.preprocess.read.streams import without_compression

_MOST_NAMES = 50


class Listing(NamedTuple):
    """The absolute paths of the files to read, and of the others in the same folders and globs."""

    files: list[str]
    left_out: set[str]


def list_files(inputs: Sequence[str], warn: Callable[[str], None]) -> Listing:
    """The inputs keep their order, and the files of a folder or a glob are sorted by path.

    Args:
        inputs: Files, folders and globs.
        warn: Is told of the files that are left out, and of those that are read but look like no data.
    """
    files: list[str] = []
    left_out: set[str] = set()
    named = []
    for given in inputs:
        name = given if os.path.exists(given) else os.path.expanduser(given)
        if places.names_one(name):
            named.append(places.absolute(name))
            files.append(named[-1])
        else:
            listing = _data_in(name, warn)
            files += listing.files
            left_out |= listing.left_out
    _check_regular_and_distinct(files)
    if len(named) > 1:  # perhaps from a glob that the shell has expanded
        doubtful = [path for path in named if clutter.reason_by_name(os.path.basename(path))]
        doubtful += clutter.copies(named, warn)
        if doubtful:
            warn(f"Reading these because they are named, though they look like copies or no data: {_listed(doubtful)}")
    return Listing(files, left_out.difference(files))


def _data_in(name: str, warn: Callable[[str], None]) -> Listing:
    """The files in a folder or a glob."""
    reasons = _reasons_to_leave_out(list(places.files_of(name, _walk)), warn)
    left_out: dict[str, list[str]] = {}
    for path, reason in reasons.items():
        if reason:
            left_out.setdefault(reason, []).append(path)
    listing = "".join(f"\n  {reason}: {_listed(paths)}" for reason, paths in left_out.items())
    taken = [path for path, reason in reasons.items() if reason is None]
    if not taken:
        if "://" in name and not is_url(name):
            raise CorpusError(f"there is no input file at {name}, which is a URL. Download or mount the files.")
        raise CorpusError(f"there is no input file at {name}.{listing}")
    if left_out:
        warn(f"Not reading {len(reasons) - len(taken)} other files in {name}. To read one, name it.{listing}")
    texts = [path for path in taken if without_compression(path).endswith(".txt")]
    if 0 < len(texts) < len(taken):
        warn(f"Reading plain text beside the other data in {name}: {_listed(texts)}")
    return Listing(taken, set(reasons).difference(taken))


def _reasons_to_leave_out(found: list[tuple[str, bool]], warn: Callable[[str], None]) -> dict[str, str | None]:
    """For each file, in order, why it is not data; or None if it is."""
    matched = {places.absolute(path) for path, is_match in found if is_match}
    reasons: dict[str, str | None] = {}  # "**" matches a folder and also the files in it, and each counts once
    for path, _ in found:
        absolute = places.absolute(path)
        reason = clutter.reason_by_name(path)
        if reason is None and absolute not in matched and not has_data_ending(path):
            reason = "files with other endings"
        if reason is None and clutter.is_pointer(path):
            reason = clutter.LFS_POINTER
        reasons[absolute] = reason
    data = [path for path, reason in reasons.items() if reason is None]
    tables = [path for path in data if path not in matched and without_compression(path).endswith(delimited.ENDINGS)]
    if len(tables) < len(data):  # they are then more often lists and statistics than text
        reasons |= dict.fromkeys(tables, "CSV and TSV files beside other data")
    regular = [path for path in data if reasons[path] is None and places.is_regular(path)]
    return reasons | dict.fromkeys(
        clutter.copies(regular, warn), "files that begin like their namesake with another compression"
    )


def _listed(paths: list[str]) -> str:
    text = ", ".join(paths[:_MOST_NAMES])
    if len(paths) > _MOST_NAMES:
        text += f" and {len(paths) - _MOST_NAMES:,} more"
    return text


def _walk(folder: str) -> list[str]:
    """All files below a folder that are not hidden. Links are followed, but not in a circle."""

    def refuse(error: OSError) -> None:
        raise CorpusError(f"{error.filename} cannot be listed: {error.strerror}.")

    files = []
    visited = set()
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(os.path.realpath(root))
        visible = sorted(name for name in folders if not name.startswith("."))
        folders[:] = [name for name in visible if os.path.realpath(os.path.join(root, name)) not in visited]
        files += [os.path.join(root, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _check_regular_and_distinct(files: list[str]) -> None:
    seen = set()
    for path in files:
        if not places.is_regular(path):
            raise CorpusError(f"{path} is not a regular file. A pipe could not be read again on a resume.")
        real_path = places.resolved(path)
        if real_path in seen:
            raise CorpusError(f"{path} is among the inputs twice. To repeat data, give it more weight in a blend.")
        seen.add(real_path)
