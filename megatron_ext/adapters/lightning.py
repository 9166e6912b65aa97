"""`DataModule`: Lightning's data side, with a resume in the middle of an epoch and on other hardware."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Self

import torch
from torch.utils.data import DataLoader, default_collate

from megatron_ext.adapters import hf_datasets
from megatron_ext.adapters.epochs import Epochs
from megatron_ext.adapters.lightning_samplers import Batches, EvaluationBatches, TrainingBatches
from megatron_ext.adapters.samplers import MegatronSampler
from megatron_ext.batch import BatchSchedule
from megatron_ext.errors import ConfigError, ResumeError, one_of, whole
from megatron_ext.files import StrPath
from megatron_ext.loading.workers import unchanged

# Lightning has two import names, whose classes do not mix.
_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
try:
    LightningDataModule = importlib.import_module(
        "pytorch_lightning" if _OLD_NAME else "lightning.pytorch"
    ).LightningDataModule
except ImportError:  # making a DataModule is the error, not looking at the package's names
    LightningDataModule = object

_ROLES = ("train", "validation", "test")
_FLAGS: dict[str, dict[str, Any]] = {
    "dataset_name": {"help": "a Hugging Face dataset"},
    "dataset_config_name": {},
    "file_type": {"choices": hf_datasets.FILE_TYPES, "help": "default: from the file's name"},
    **{f"{role}_file": {"nargs": "+"} for role in _ROLES},
    **{f"{role}_split": {"help": "its name in the dataset"} for role in _ROLES},
    **{f"{role}_batch_size": {"type": int, "help": "on each data-parallel rank"} for role in _ROLES},
    "preparation_workers": {"type": int},
    "num_workers": {"type": int, "help": "for each loader"},
    "sampler": {"choices": ("sequential", "random")},
}
Files = StrPath | Sequence[StrPath] | None


class _Origin(NamedTuple):
    """Where a fit began."""

    consumed_samples: int
    batches: int
    global_batch_size: int  # a callback may change the accumulation later


@dataclass
class _ExactMean:
    """Lightning averages the ranks' sample counts as integers, which inflates a logged mean if their shares differ."""

    reduce: Callable[..., Any]

    def __call__(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        counts = reduce_op in ("mean", "avg") and getattr(tensor, "dtype", None) == torch.int64
        return self.reduce(tensor.float() if counts else tensor, group=group, reduce_op=reduce_op)


@dataclass(eq=False, repr=False)
class DataModule(LightningDataModule):  # type: ignore[misc,valid-type]
    """From ready datasets, a dataset's name, or files. Any split may be missing. docs/lightning.md has the options."""

    train: Any = None
    validation: Any = None
    test: Any = None
    _: KW_ONLY
    dataset_name: str | None = None
    dataset_config_name: str | None = None
    train_file: Files = None
    validation_file: Files = None
    test_file: Files = None
    file_type: str | None = None
    train_split: str = "train"
    validation_split: str = "validation"
    test_split: str = "test"
    train_batch_size: int = 8
    validation_batch_size: int = 8
    test_batch_size: int = 8
    preparation_workers: int | None = None
    num_workers: int = 0
    sampler: str = "random"
    seed: int = 1234
    collate_fn: Callable[[list[Any]], Any] | None = None

    def __post_init__(self) -> None:
        if LightningDataModule is object:
            raise ConfigError("DataModule needs the lightning extra: pip install lightning datasets")
        super().__init__()
        one_of("sampler", self.sampler, ("sequential", "random"))
        for role in _ROLES:
            whole(f"{role}_batch_size", getattr(self, f"{role}_batch_size"))
        self.datasets = {role: data for role in _ROLES if (data := getattr(self, role)) is not None}
        if paths := [role for role, data in self.datasets.items() if isinstance(data, str | os.PathLike)]:
            raise ConfigError(f"{paths[0]} takes a dataset. Give a path as {paths[0]}_file, or a name as dataset_name.")
        given = {role: files for role in _ROLES if (files := getattr(self, f"{role}_file"))}
        lists: dict[str, Any] = {
            k: [each] if isinstance(each, str | os.PathLike) else each for k, each in given.items()
        }
        self._files = {role: [os.fspath(path) for path in paths] for role, paths in lists.items()}
        if sum(map(bool, (self.datasets, self.dataset_name, self._files))) != 1:
            raise ConfigError("a DataModule needs exactly one kind of source: datasets, a dataset_name, or files.")
        renamed = any(getattr(self, f"{role}_split") != role for role in _ROLES)
        if ((renamed or self.dataset_config_name) and not self.dataset_name) or (self.file_type and not self._files):
            raise ConfigError("split names and dataset_config_name go with dataset_name, and file_type with files.")
        self._restored: dict[str, Any] | None = None
        self._origin: _Origin | None = None

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        group = parser.add_argument_group("data")
        for name, options in _FLAGS.items():
            group.add_argument(f"--{name.replace('_', '-')}", default=getattr(cls, name), **options)
        return parser

    @classmethod
    def from_arguments(cls, args: argparse.Namespace, **options: Any) -> Self:
        """A `--seed` of the script's own is taken too."""
        seed = {} if getattr(args, "seed", None) is None else {"seed": args.seed}
        return cls(**{name: getattr(args, name) for name in _FLAGS} | seed | options)

    def _load(self) -> dict[str, Any]:
        if self.dataset_name:
            splits = {role: getattr(self, f"{role}_split") for role in _ROLES}
            return hf_datasets.from_name(self.dataset_name, self.dataset_config_name, splits, self.preparation_workers)
        return hf_datasets.from_files(self._files, self.file_type, self.preparation_workers)

    def prepare_data(self) -> None:
        """Lightning calls this on one rank of each node, which fills the cache for the others."""
        if not self.datasets:
            self._load()

    def setup(self, stage: str | None = None) -> None:
        self.datasets = self.datasets or self._load()
        if self.trainer and self.trainer.world_size > 1 and not isinstance(self.trainer.strategy.reduce, _ExactMean):
            self.trainer.strategy.reduce = _ExactMean(self.trainer.strategy.reduce)

    def teardown(self, stage: str | None = None) -> None:
        if stage == "fit" and self._origin:
            self._restored, self._origin = self.state_dict(), None

    def _place(self) -> tuple[int, int]:
        """The data-parallel rank and size: Megatron's if its groups are up, else the strategy's."""
        megatron = sys.modules.get("megatron.core.parallel_state")
        if megatron and megatron.is_initialized():
            return megatron.get_data_parallel_rank(), megatron.get_data_parallel_world_size()
        place = getattr(self.trainer.strategy, "distributed_sampler_kwargs", None) if self.trainer else None
        return (place["rank"], place["num_replicas"]) if place else (0, 1)

    @property
    def _round(self) -> int:
        """Samples in one batch on all ranks."""
        return self.train_batch_size * self._place()[1]

    @property
    def _global_batch_size(self) -> int:
        if self._origin:
            return self._origin.global_batch_size
        return self._round * int(self.trainer.accumulate_grad_batches if self.trainer else 1)

    @property
    def consumed_samples(self) -> int:
        """Counted from the trainer's progress, never from a sampler, which reads ahead."""
        if self._origin is None:
            return int(self._restored["consumed_samples"]) if self._restored else 0
        batches = self.trainer.fit_loop.epoch_loop.batch_progress.total.processed - self._origin.batches
        return int(self._origin.consumed_samples + batches * self._round)

    def _order(self) -> dict[str, Any]:
        return {"samples": len(self.datasets.get("train", ())), "sampler": self.sampler, "seed": self.seed}

    def state_dict(self) -> dict[str, Any]:
        sizes = {"round": self._round, "global_batch_size": self._global_batch_size}
        return {"version": 1, "consumed_samples": self.consumed_samples, "order": self._order(), **sizes}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored, self._origin = state_dict, None

    def _begin(self) -> None:
        trainer, saved = self.trainer, self._restored
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if saved and (trainer.global_step or progress.total.processed):  # else it is left from another trainer
            if saved["version"] != 1 or saved["order"] != self._order():
                raise ResumeError(f"the checkpoint's training data was {saved['order']}, and is now {self._order()}.")
            if saved["global_batch_size"] != self._global_batch_size:
                raise ResumeError(
                    f"the checkpoint's global batch size was {saved['global_batch_size']}, and is now "
                    f"{self._global_batch_size}. Restore it with train_batch_size or accumulate_grad_batches."
                )
            consumed = saved["consumed_samples"] - saved["consumed_samples"] % self._round
            if saved["round"] != self._round:  # Lightning counts its place in the epoch in batches of the old size
                done = progress.current.processed * saved["round"] // self._round
                behind = progress.current.processed - progress.current.completed
                progress.current.ready = progress.current.started = progress.current.processed = done
                progress.current.completed = done - behind
        else:
            consumed = getattr(trainer.lightning_module, "consumed_samples", None) if trainer.global_step else 0
            consumed = trainer.global_step * self._global_batch_size if consumed is None else int(consumed)
        self._origin = _Origin(consumed, progress.total.processed, self._global_batch_size)

    def _loader(self, dataset: Any, sampler: Any, mark_padding: bool = False) -> DataLoader[Any]:
        collate = self.collate_fn or getattr(dataset, "collate_fn", None) or default_collate
        on_gpu = bool(self.trainer) and self.trainer.strategy.root_device.type == "cuda"
        batches = Batches(dataset, collate, mark_padding)
        return DataLoader(
            batches, None, sampler=sampler, collate_fn=unchanged, num_workers=self.num_workers, pin_memory=on_gpu
        )

    def _consumed_now(self) -> int:
        if self._origin is None and self.trainer:
            self._begin()
        return self.consumed_samples

    def train_dataloader(self) -> DataLoader[Any]:
        if "train" not in self.datasets:
            raise ConfigError("the DataModule has no training split.")
        self._consumed_now()  # Lightning would hide a refusal that came from inside the sampler
        if (samples := len(self.datasets["train"])) < self._global_batch_size:
            raise ConfigError(
                f"the training split has {samples} samples, and a global batch {self._global_batch_size}."
            )
        epochs = Epochs(samples, BatchSchedule.constant(self._global_batch_size), "drop")
        seed = self.seed if self.sampler == "random" else None
        sampler = MegatronSampler(
            epochs, self.train_batch_size, *self._place(), repeat=True, seed=seed, whole_share=False, record=False
        )
        return self._loader(self.datasets["train"], TrainingBatches(sampler, self._consumed_now))

    def _evaluation(self, role: str) -> Any:
        if not len(dataset := self.datasets.get(role, ())):
            return []
        sampler = EvaluationBatches(len(dataset), getattr(self, f"{role}_batch_size"), *self._place())
        return self._loader(dataset, sampler, sampler.may_pad)

    def val_dataloader(self) -> Any:
        return self._evaluation("validation")

    def test_dataloader(self) -> Any:
        return self._evaluation("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation("test")
