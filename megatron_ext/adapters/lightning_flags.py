"""The command-line flags of a `DataModule`, for the user's own argument parser."""

import argparse
from typing import Any, NamedTuple

from megatron_ext.adapters.hf_datasets import FILE_TYPES


class _Flag(NamedTuple):
    """A flag, named for the field that it sets."""

    field: str
    help: str
    type: type = str
    nargs: str | None = None
    choices: tuple[str, ...] | None = None


_FLAGS = (
    _Flag("dataset_name", "a Hugging Face dataset"),
    _Flag("dataset_config_name", "one of that dataset's configurations"),
    _Flag("file_type", "the type of the files; by default, their ending tells", choices=FILE_TYPES),
    _Flag("train_file", "the files to train on", nargs="+"),
    _Flag("validation_file", "the files to validate on", nargs="+"),
    _Flag("test_file", "the files to test and predict on", nargs="+"),
    _Flag("train_split", "the dataset's name for the training split"),
    _Flag("validation_split", "the dataset's name for the validation split"),
    _Flag("test_split", "the dataset's name for the test split"),
    _Flag("train_batch_size", "samples in a training batch, on each data-parallel rank", int),
    _Flag("validation_batch_size", "samples in a validation batch, on each data-parallel rank", int),
    _Flag("test_batch_size", "samples in a test batch, on each data-parallel rank", int),
    _Flag("preparation_workers", "processes that download and prepare the dataset", int),
    _Flag("num_workers", "worker processes for each loader", int),
    _Flag("sampler", "the order of the training samples", choices=("sequential", "random")),
)


def add_flags(parser: argparse.ArgumentParser, data_module_class: type) -> None:
    """Add the flags as a group, with that class's defaults."""
    group = parser.add_argument_group("data")
    for flag in _FLAGS:
        group.add_argument(
            "--" + flag.field.replace("_", "-"),
            default=getattr(data_module_class, flag.field),
            help=flag.help,
            type=flag.type,
            nargs=flag.nargs,
            choices=flag.choices,
        )


def read_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of a `DataModule` from parsed flags, with the script's own `--seed` if it has one."""
    fields = {flag.field: getattr(args, flag.field) for flag in _FLAGS}
    if getattr(args, "seed", None) is not None:
        fields["seed"] = args.seed
    return fields
