"""The splits of a Hugging Face dataset, by its name or from local files."""

import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Literal, TypeAlias, get_args

from megatron_ext.adapters.padding import MapDataset
from megatron_ext.errors import ConfigError, CorpusError

Role: TypeAlias = Literal["train", "validation", "test"]
"""What a split is used for. The dataset's own name for it may be another."""

FileType: TypeAlias = Literal["json", "csv", "parquet", "arrow", "text", "jsonl", "txt", "tsv"]
FILE_TYPES: tuple[str, ...] = get_args(FileType)
_BUILDERS = {"jsonl": "json", "txt": "text", "tsv": "csv"}  # each other type has a builder of its own name


def _import_datasets() -> ModuleType:
    try:
        import datasets
    except ImportError:
        raise ConfigError("datasets by name or from files need that package: pip install datasets") from None
    module: ModuleType = datasets
    return module


def from_name(name: str, config: str | None, splits: Mapping[Role, str], workers: int | None) -> dict[Role, MapDataset]:
    """The splits of a named dataset. One that keeps its usual name may be missing; one that the user named may not."""
    datasets = _import_datasets()
    available = datasets.load_dataset(name, config, num_proc=workers)
    loaded = {}
    for role, split in splits.items():
        if split in available:
            loaded[role] = available[split]
        elif split.partition("[")[0] in available:  # a slice, such as "train[:1%]"
            loaded[role] = datasets.load_dataset(name, config, split=split, num_proc=workers)
        elif split != role:
            raise ConfigError(f"the dataset {name} has no split {split!r}; it has {list(available)}.")
    return loaded


def from_files(
    files: Mapping[Role, Sequence[str]], file_type: str | None, workers: int | None
) -> dict[Role, MapDataset]:
    """A dataset for each role's files. Without `file_type`, the ending of a role's first file tells the type."""
    loaded = {}
    for role, paths in files.items():
        _check_files(role, paths)
        loaded[role] = _load_files(paths, _file_type(paths[0], file_type), workers)
    return loaded


def _check_files(role: Role, paths: Sequence[str]) -> None:
    for path in paths:
        if not os.path.isfile(path):
            raise CorpusError(f"there is no {role} file {path}.")
    if all(os.path.getsize(path) == 0 for path in paths):
        raise CorpusError(f"the {role} file {paths[0]} is empty.")


def _file_type(path: str, given: str | None) -> str:
    file_type = given
    if not file_type:
        file_type = os.path.splitext(path)[1].removeprefix(".")
    if file_type not in FILE_TYPES:
        raise ConfigError(f"the file type must be one of {', '.join(FILE_TYPES)}, not {file_type!r}.")
    return file_type


def _load_files(paths: Sequence[str], file_type: str, workers: int | None) -> MapDataset:
    datasets = _import_datasets()
    builder = _BUILDERS.get(file_type, file_type)
    options = {}
    if file_type == "tsv":
        options["delimiter"] = "\t"
    try:
        dataset: MapDataset = datasets.load_dataset(
            builder, data_files=list(paths), split="train", num_proc=workers, **options
        )
    except datasets.exceptions.DatasetGenerationError as error:
        cause: BaseException = error
        if error.__cause__ is not None:
            cause = error.__cause__
        raise CorpusError(f"{', '.join(paths)} cannot be read as {file_type}: {cause}") from None
    return dataset
