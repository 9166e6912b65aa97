"""The splits of a Hugging Face dataset, by its name or from local files."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_ext.errors import ConfigError, CorpusError

_TYPES = {"jsonl": "json", "txt": "text", "tsv": "csv"}
FILE_TYPES = ("json", "csv", "parquet", "arrow", "text", *_TYPES)


def _library() -> Any:
    try:
        import datasets
    except ImportError:
        raise ConfigError("datasets by name or from files need that package: pip install datasets") from None
    return datasets


def from_name(name: str, config: str | None, splits: Mapping[str, str], workers: int | None) -> dict[str, Any]:
    """A split that keeps its usual name may be missing; one that the user named may not."""
    found = _library().load_dataset(name, config, num_proc=workers)
    loaded = {}
    for role, split in splits.items():
        if split in found:
            loaded[role] = found[split]
        elif split.partition("[")[0] in found:  # a slice, such as "train[:1%]"
            loaded[role] = _library().load_dataset(name, config, split=split, num_proc=workers)
        elif split != role:
            raise ConfigError(f"the dataset {name} has no split {split!r}; it has {list(found)}.")
    return loaded


def from_files(files: Mapping[str, Sequence[str]], file_type: str | None, workers: int | None) -> dict[str, Any]:
    loaded = {}
    for role, paths in files.items():
        if missing := [path for path in paths if not os.path.isfile(path)]:
            raise CorpusError(f"there is no {role} file {missing[0]}.")
        if not any(map(os.path.getsize, paths)):
            raise CorpusError(f"the {role} file {paths[0]} is empty.")
        kind = file_type or os.path.splitext(paths[0])[1][1:]
        if kind not in FILE_TYPES:
            raise ConfigError(f"the file type must be one of {', '.join(FILE_TYPES)}, not {kind!r}.")
        options = {"delimiter": "\t"} if kind == "tsv" else {}
        try:
            loaded[role] = _library().load_dataset(
                _TYPES.get(kind, kind), data_files=list(paths), split="train", num_proc=workers, **options
            )
        except _library().exceptions.DatasetGenerationError as error:
            raise CorpusError(f"{', '.join(paths)} cannot be read as {kind}: {error.__cause__ or error}") from None
    return loaded
