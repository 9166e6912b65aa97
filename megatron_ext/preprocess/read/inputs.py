"""From what the user names to a stable list of files."""

import glob
import os
import re
from collections.abc import Callable, Sequence

from megatron_ext.errors import CorpusError
from megatron_ext.preprocess.read.formats import has_data_ending

_NOT_DATA = re.compile(
    r"""(
        _document\.(bin|idx|meta\.json) | \.receipt\.json | \.skipped\.jsonl | \.lock  # our own outputs
        | \.parts/(task-[^/]*|skipped\.jsonl) | \.logs/[^/]*\.(out|sbatch)             # and our work in progress
        | /(dataset_(info|dict)|state)\.json                                           # from Hugging Face's datasets
        | /_temporary/.*                                                               # Spark's unfinished copies
    )$""",
    re.VERBOSE,
)


def list_files(inputs: Sequence[str], note: Callable[[str], None]) -> list[str]:
    """The absolute paths of the files to read: the inputs in their order, and within a folder or a glob by path.

    Args:
        inputs: Files, folders and globs.
        note: Is told of the files that are left out.
    """
    files: list[str] = []
    for name in inputs:
        taken, left_out = _expand(name)
        if left_out:
            note(f"Not reading {len(left_out)} other files in {name}, such as {left_out[0]}")
        if not taken:
            raise CorpusError(f"there is no input file at {name}.")
        files += taken
    _check_regular_and_distinct(files)
    return files


def _expand(name: str) -> tuple[list[str], list[str]]:
    """The files that one input stands for: those to read, and the others."""
    if not os.path.exists(name):
        matches = sorted(glob.glob(os.path.expanduser(name), recursive=True))
    elif os.path.isdir(name):
        matches = [name]
    else:
        return [os.path.abspath(name)], []
    matched = set(matches)
    is_data: dict[str, bool] = {}  # "**" matches a folder and also the files in it, and each counts once
    for match in matches:
        paths = _walk(match) if os.path.isdir(match) else [match]
        for path in paths:
            wanted = path in matched or has_data_ending(path)
            is_data[os.path.abspath(path)] = wanted and not _NOT_DATA.search("/" + path)
    taken = [path for path in is_data if is_data[path]]
    left_out = [path for path in is_data if not is_data[path]]
    return taken, left_out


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
        if not os.path.isfile(path):
            raise CorpusError(f"{path} is not a regular file. A pipe could not be read again on a resume.")
        real_path = os.path.realpath(path)
        if real_path in seen:
            raise CorpusError(f"{path} is among the inputs twice. To repeat data, give it more weight in a blend.")
        seen.add(real_path)
