"""`DataModule`: Lightning's data side, with a resume in the middle of an epoch and on other hardware."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias, get_args

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, default_collate

from megatron_ext.adapters import hf_datasets, lightning_flags, lightning_resume
from megatron_ext.adapters.epochs import Epochs
from megatron_ext.adapters.hf_datasets import FileType, Role
from megatron_ext.adapters.lightning_resume import DataState, FitStart, SampleOrder
from megatron_ext.adapters.lightning_samplers import BatchDataset, EvaluationSampler, TrainingLoader, TrainingSampler
from megatron_ext.adapters.megatron_sampler import MegatronSampler
from megatron_ext.adapters.padding import Collate, Collated, MapDataset
from megatron_ext.batch import BatchSchedule
from megatron_ext.errors import ConfigError, one_of, whole
from megatron_ext.files import StrPath
from megatron_ext.loading.workers import unchanged

Files: TypeAlias = StrPath | Sequence[StrPath] | None
SamplerName: TypeAlias = Literal["sequential", "random"]
EvaluationLoader: TypeAlias = DataLoader[Collated] | list[DataLoader[Collated]]
"""A loader, or for a missing split the empty list, which makes Lightning skip that loop."""


def _lightning_base_class() -> type:
    """Lightning has two import names, whose classes do not mix. Take the old one only if the script has."""
    name = "lightning.pytorch"
    if "pytorch_lightning" in sys.modules and name not in sys.modules:
        name = "pytorch_lightning"
    try:
        base: type = importlib.import_module(name).LightningDataModule
    except ImportError:  # making a DataModule is the error, not looking at the package's names
        return object
    return base


LightningDataModule = _lightning_base_class()


class _DataParallel(NamedTuple):
    rank: int
    size: int


@dataclass
class _ExactMean:
    """Stands in for a strategy's `reduce`.

    Lightning averages the ranks' sample counts as integers, which inflates a logged mean if their shares differ.
    """

    reduce: Callable[..., object]

    def __call__(
        self, tensor: object, group: dist.ProcessGroup | None = None, reduce_op: dist.ReduceOp | str | None = "mean"
    ) -> object:
        if reduce_op in ("mean", "avg") and isinstance(tensor, torch.Tensor) and tensor.dtype == torch.int64:
            tensor = tensor.float()
        return self.reduce(tensor, group=group, reduce_op=reduce_op)


@dataclass(eq=False, repr=False)
class DataModule(LightningDataModule):  # type: ignore[misc,valid-type]
    """A `LightningDataModule` that resumes at the exact sample, and evaluates each sample once.

    Its data comes from one of three kinds of source: ready datasets, a dataset's name, or files. Any split may be
    missing.

    Attributes:
        train: A map-style dataset to train on.
        validation: One to validate on.
        test: One to test and predict on.
        dataset_name: A Hugging Face dataset.
        dataset_config_name: One of that dataset's configurations.
        train_file: A file to train on, or several.
        validation_file: A file to validate on, or several.
        test_file: A file to test and predict on, or several.
        file_type: The type of the files. By default, their ending tells.
        train_split: The named dataset's split to train on, or a slice of one such as "train[:1%]".
        validation_split: Its split to validate on.
        test_split: Its split to test and predict on.
        train_batch_size: The samples in a training batch, on each data-parallel rank.
        validation_batch_size: The most samples in a validation batch, on each data-parallel rank.
        test_batch_size: The most samples in a test or prediction batch, on each data-parallel rank.
        preparation_workers: The processes that download and prepare a dataset.
        num_workers: The worker processes of each loader.
        sampler: The order of the training samples. "random" shuffles anew for each epoch.
        seed: The seed of that order. Lightning's `seed_everything` has no part in it.
        collate_fn: Makes a batch from a list of samples. By default it is the dataset's own, or else torch's.
    """

    train: MapDataset | None = None
    validation: MapDataset | None = None
    test: MapDataset | None = None
    _: KW_ONLY
    dataset_name: str | None = None
    dataset_config_name: str | None = None
    train_file: Files = None
    validation_file: Files = None
    test_file: Files = None
    file_type: FileType | None = None
    train_split: str = "train"
    validation_split: str = "validation"
    test_split: str = "test"
    train_batch_size: int = 8
    validation_batch_size: int = 8
    test_batch_size: int = 8
    preparation_workers: int | None = None
    num_workers: int = 0
    sampler: SamplerName = "random"
    seed: int = 1234
    collate_fn: Collate | None = None

    def __post_init__(self) -> None:
        if LightningDataModule is object:
            raise ConfigError("DataModule needs the lightning extra: pip install lightning datasets")
        super().__init__()
        one_of("sampler", self.sampler, get_args(SamplerName))
        whole("train_batch_size", self.train_batch_size)
        whole("validation_batch_size", self.validation_batch_size)
        whole("test_batch_size", self.test_batch_size)
        self.datasets = self._given_datasets()
        self._files = self._given_files()
        self._check_source()
        self._saved: DataState | None = None  # from a checkpoint, or from the end of the last fit
        self._fit_start: FitStart | None = None  # set while a fit runs
        self._start_is_final = False  # until then, Lightning may still restore its counters

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add a flag for each option but the ready datasets, `seed` and `collate_fn`.

        Args:
            parser: The script's parser.

        Returns:
            That parser.
        """
        lightning_flags.add_flags(parser, cls)
        return parser

    @classmethod
    def from_arguments(cls, args: argparse.Namespace, **options: Any) -> Self:
        """Make a module from the flags of `add_arguments`.

        Args:
            args: The parsed flags. A `--seed` of the script's own is taken too.
            **options: Further fields, such as `collate_fn`. They win over flags.
        """
        return cls(**(lightning_flags.read_flags(args) | options))

    # Where the data comes from.

    def _given_datasets(self) -> dict[Role, MapDataset]:
        given: dict[Role, MapDataset | None] = {"train": self.train, "validation": self.validation, "test": self.test}
        datasets = {}
        for role, dataset in given.items():
            if isinstance(dataset, str | os.PathLike):
                raise ConfigError(f"{role} takes a dataset. Give a path as {role}_file, or a name as dataset_name.")
            if dataset is not None:
                datasets[role] = dataset
        return datasets

    def _given_files(self) -> dict[Role, list[str]]:
        given: dict[Role, Files] = {
            "train": self.train_file,
            "validation": self.validation_file,
            "test": self.test_file,
        }
        files = {}
        for role, paths in given.items():
            if not paths:
                continue
            if isinstance(paths, str | os.PathLike):
                paths = [paths]
            files[role] = [os.path.expanduser(path) for path in paths]
        return files

    def _split_names(self) -> dict[Role, str]:
        return {"train": self.train_split, "validation": self.validation_split, "test": self.test_split}

    def _check_source(self) -> None:
        kinds_given = [bool(self.datasets), bool(self.dataset_name), bool(self._files)]
        if kinds_given.count(True) != 1:
            raise ConfigError("a DataModule needs exactly one kind of source: datasets, a dataset_name, or files.")
        has_renamed_split = any(split != role for role, split in self._split_names().items())
        needs_name = has_renamed_split or bool(self.dataset_config_name)
        if (needs_name and not self.dataset_name) or (self.file_type and not self._files):
            raise ConfigError("split names and dataset_config_name go with dataset_name, and file_type with files.")

    def _load(self) -> dict[Role, MapDataset]:
        workers = self.preparation_workers
        if self.dataset_name:
            name = os.path.expanduser(self.dataset_name)  # it may be a folder
            return hf_datasets.from_name(name, self.dataset_config_name, self._split_names(), workers)
        return hf_datasets.from_files(self._files, self.file_type, workers)

    def prepare_data(self) -> None:
        """Fill the dataset cache. Lightning calls this on one rank of each node, before the others read."""
        if not self.datasets:
            self._load()

    def setup(self, stage: str | None = None) -> None:
        """Open the datasets. Lightning calls this on every rank.

        Args:
            stage: The loop that begins. All splits are opened, whichever it is.
        """
        if not self.datasets:
            self.datasets = self._load()
        if self.trainer and self.trainer.world_size > 1 and not isinstance(self.trainer.strategy.reduce, _ExactMean):
            self.trainer.strategy.reduce = _ExactMean(self.trainer.strategy.reduce)

    # The sizes of a batch.

    def _data_parallel(self) -> _DataParallel:
        """Megatron's data-parallel rank and size if its groups are up, else the strategy's."""
        megatron = sys.modules.get("megatron.core.parallel_state")
        if megatron is not None and megatron.is_initialized():
            return _DataParallel(megatron.get_data_parallel_rank(), megatron.get_data_parallel_world_size())
        if self.trainer:
            sampler_kwargs = getattr(self.trainer.strategy, "distributed_sampler_kwargs", None)
            if sampler_kwargs:
                return _DataParallel(sampler_kwargs["rank"], sampler_kwargs["num_replicas"])
        return _DataParallel(0, 1)

    @property
    def _round_size(self) -> int:
        """The samples in one training batch on all ranks together."""
        return self.train_batch_size * self._data_parallel().size

    @property
    def _global_batch_size(self) -> int:
        if self._fit_start is not None:
            return self._fit_start.global_batch_size
        if self.trainer:
            return self._round_size * int(self.trainer.accumulate_grad_batches)
        return self._round_size

    # Saving and resuming.

    @property
    def consumed_samples(self) -> int:
        """The training samples that all ranks have consumed, over all epochs and resumes."""
        if self._fit_start is not None:
            batches = lightning_resume.batches_processed(self.trainer) - self._fit_start.batches
            return int(self._fit_start.consumed_samples + batches * self._round_size)
        if self._saved:
            return int(self._saved["consumed_samples"])
        return 0

    def _sample_order(self) -> SampleOrder:
        return SampleOrder(samples=len(self.datasets.get("train", ())), sampler=self.sampler, seed=self.seed)

    def state_dict(self) -> DataState:
        """What Lightning puts into its checkpoint for this module."""
        return DataState(
            version=lightning_resume.STATE_VERSION,
            consumed_samples=self.consumed_samples,
            order=self._sample_order(),
            round=self._round_size,
            global_batch_size=self._global_batch_size,
        )

    def load_state_dict(self, state_dict: DataState) -> None:
        """Keep a checkpoint's state for the next fit. Lightning restores its own counters only later.

        Args:
            state_dict: A result of `state_dict`.
        """
        self._await_fit(state_dict)

    def teardown(self, stage: str | None = None) -> None:
        """After a fit, keep its count, so that a further fit of the same trainer continues from there.

        Args:
            stage: The loop that has ended.
        """
        if stage == "fit" and self._fit_start is not None:
            self._confirm_start()  # a fit that had nothing left to do has begun no epoch
            self._await_fit(self.state_dict())

    def _await_fit(self, saved: DataState) -> None:
        self._saved = saved
        self._fit_start = None
        self._start_is_final = False

    def _confirm_start(self) -> None:
        """Start anew if the loader was asked for before Lightning restored its counters."""
        if self._start_is_final or not self.trainer:
            return
        if self._fit_start is not None and self._fit_start.batches != lightning_resume.batches_processed(self.trainer):
            self._fit_start = None
        self._start_fit_once()
        self._start_is_final = True

    def _start_fit_once(self) -> None:
        if self._fit_start is None and self.trainer:
            self._fit_start = lightning_resume.start_fit(
                self.trainer, self._saved, self._sample_order(), self._round_size, self._global_batch_size
            )

    def _consumed_before_pass(self) -> int:
        self._start_fit_once()  # a further fit may reuse the loader
        return self.consumed_samples

    # The loaders.

    def train_dataloader(self) -> DataLoader[Collated]:
        """The training loader. An epoch has whole global batches only."""
        if "train" not in self.datasets:
            raise ConfigError("the DataModule has no training split.")
        self._start_fit_once()  # so that a refusal comes as early as it can
        dataset = self.datasets["train"]
        if len(dataset) < self._global_batch_size:
            raise ConfigError(
                f"the training split has {len(dataset)} samples, and a global batch {self._global_batch_size}."
            )
        epochs = Epochs(len(dataset), BatchSchedule.constant(self._global_batch_size), "drop")
        rank, ranks = self._data_parallel()
        seed = None
        if self.sampler == "random":
            seed = self.seed
        sampler = MegatronSampler(
            epochs, self.train_batch_size, rank, ranks, repeat=True, seed=seed, whole_share=False, record=False
        )
        return TrainingLoader(
            BatchDataset(dataset, self._collate_for(dataset)),
            TrainingSampler(sampler, self._consumed_before_pass, self._confirm_start),
            num_workers=self.num_workers,
            pin_memory=self._is_on_gpu(),
        )

    def val_dataloader(self) -> EvaluationLoader:
        """A loader that serves each sample of the validation split once."""
        return self._evaluation_loader("validation", self.validation_batch_size)

    def test_dataloader(self) -> EvaluationLoader:
        """A loader that serves each sample of the test split once."""
        return self._evaluation_loader("test", self.test_batch_size)

    def predict_dataloader(self) -> EvaluationLoader:
        """The same as the test loader."""
        return self._evaluation_loader("test", self.test_batch_size)

    def _evaluation_loader(self, role: Role, batch_size: int) -> EvaluationLoader:
        dataset = self.datasets.get(role)
        if dataset is None or len(dataset) == 0:
            return []
        rank, ranks = self._data_parallel()
        sampler = EvaluationSampler(len(dataset), batch_size, rank, ranks)
        return DataLoader(
            BatchDataset(dataset, self._collate_for(dataset), mark_padding=sampler.may_pad),
            batch_size=None,
            sampler=sampler,
            collate_fn=unchanged,
            num_workers=self.num_workers,
            pin_memory=self._is_on_gpu(),
        )

    def _collate_for(self, dataset: MapDataset) -> Collate:
        collate = self.collate_fn
        if collate is None:
            collate = getattr(dataset, "collate_fn", None)
        if collate is None:
            collate = default_collate
        return collate

    def _is_on_gpu(self) -> bool:
        return bool(self.trainer) and self.trainer.strategy.root_device.type == "cuda"
