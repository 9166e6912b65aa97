"""The folder that an export writes to. Until it is whole, it lacks the file by which readers know it."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_ext.errors import ConfigError
from megatron_ext.files import StrPath, local_path, locked, sync
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.weights.pretrained import COMPANIONS

_MARK = "EXPORT_UNFINISHED"
_LAST = ("config.json", "latest_checkpointed_iteration.txt")
_OURS = re.compile(r"model.*\.safetensors.*|iter_\d+|release|run\.json|additional_chat_templates|.*\.partial")


@contextmanager
def destination(given: StrPath) -> Iterator[Path]:
    """An empty folder. What an interrupted export has left there is removed, and anything else is refused."""
    folder = local_path(given, "the folder to export to")
    for place in (folder.resolve(), *folder.resolve().parents):
        if place.name == "checkpoints" and RunFolder(place.parent).history_path.exists():
            raise ConfigError(f"{folder} lies among the checkpoints of a run, which may prune it. Export elsewhere.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    names = {path.name for path in folder.iterdir()}
    if names and not (_MARK in names and all(map(_is_ours, names - {_MARK}))):
        raise ConfigError(f"{folder} is not empty. Export to a new folder.")
    try:
        with locked(folder / _MARK, ConfigError(f"another export is writing to {folder}.")):
            _clear(folder)
            try:
                yield folder
            except BaseException:
                _clear(folder)
                raise
        sync(folder)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _is_ours(name: str) -> bool:
    return name in (*_LAST, *COMPANIONS) or _OURS.fullmatch(name) is not None


def _clear(folder: Path) -> None:
    for name in _LAST:
        (folder / name).unlink(missing_ok=True)
    for path in folder.iterdir():
        if _is_ours(path.name) and path.is_dir():
            shutil.rmtree(path)
        elif _is_ours(path.name):
            path.unlink()
