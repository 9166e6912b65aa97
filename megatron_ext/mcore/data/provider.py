"""A plan's data as datasets in the contract of Megatron's `pretrain`."""

import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from megatron.core.datasets.utils import Split
from torch.utils.data import Dataset

from megatron_ext.data.full_pass import FullPass
from megatron_ext.data.masks import Masks
from megatron_ext.data.source import Sample, SampleReader, Source
from megatron_ext.errors import ConfigError
from megatron_ext.plan import Plan

# The length of a dataset whose positions run on for ever. The number of samples that Megatron asks for will not do:
# it is too small after a resume with other settings.
_ENDLESS = 2**48


@dataclass
class PositionDataset(Dataset[Sample]):
    """Item n is the sample at position n, so Megatron's in-order sampler resumes at the right place.

    Attributes:
        data: The samples.
        masks: What each holds beside its tokens.
        size: The number of items.
        index_split: Whether this is training, validation or test data. Megatron's loader reads this name.
        plan: For training data, whose samples may change their length.
    """

    data: SampleReader
    masks: Masks
    size: int
    index_split: Split
    plan: Plan | None = None

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        positions = list(indices)
        if any(not 0 <= position < self.size for position in positions):
            raise IndexError(f"the dataset has samples 0 to {self.size - 1}.")
        samples = []
        for data, same_length in itertools.groupby(positions, self._data_at):
            samples += data.samples(list(same_length), self.masks)
        for sample in samples:
            sample.pop("cu_seqlens", None)  # Megatron's scripts separate documents by the dense mask
        return samples

    def _data_at(self, position: int) -> SampleReader:
        if self.plan is None:
            return self.data
        return self.plan.data_by_seq_length[self.plan.seq_lengths.length_at(position)]


_EvaluationData: TypeAlias = PositionDataset | list[PositionDataset] | None


@dataclass(eq=False)
class DatasetProvider:
    """What Megatron's `pretrain` calls for its datasets. The fields are the arguments of `dataset_provider`."""

    plan: Plan
    create_attention_mask: bool
    full_validation: bool

    # Megatron then calls the provider on every rank. Building costs nothing, and all ranks know the lengths.
    is_distributed: bool = True

    def __call__(
        self, sizes: Sequence[int | None], vp_stage: int | None = None
    ) -> tuple[PositionDataset, _EvaluationData, _EvaluationData]:
        """The training, validation and test data, given the samples that Megatron wants of each."""
        _check_dataloader_type()
        return (
            self._dataset(self.plan.data, sizes[0], Split.train),
            self._evaluation_data(self.plan.valid, sizes[1], Split.valid),
            self._evaluation_data(self.plan.test, sizes[2], Split.test),
        )

    def _is_full_pass(self, split: Split) -> bool:
        return self.full_validation and split is Split.valid

    def _dataset(self, data: Source, samples_wanted: int | None, split: Split) -> PositionDataset:
        if data.masks.reset_attention_mask and not self.create_attention_mask:
            raise ConfigError(
                "in Megatron's scripts, reset_attention_mask works only through the dense attention mask."
            )
        masks = replace(data.masks, create_attention_mask=self.create_attention_mask)
        if self._is_full_pass(split):
            full_pass = FullPass(data)
            return PositionDataset(full_pass, masks, len(full_pass), split)
        size = _ENDLESS
        if data.limit is not None:
            size = data.limit
        elif samples_wanted is not None:
            size = max(size, samples_wanted)
        return PositionDataset(data, masks, size, split, self.plan if split is Split.train else None)

    def _evaluation_data(self, sets: Mapping[str, Source], samples_wanted: int | None, split: Split) -> _EvaluationData:
        """None, one dataset or a list of several, as Megatron wants them."""
        if len(sets) > 1 and not self._is_full_pass(split):
            raise ConfigError(
                "Megatron's loop takes one test set, and several validation sets only with --full-validation."
            )
        datasets = [self._dataset(data, samples_wanted, split) for data in sets.values()]
        if not datasets:
            return None
        if len(datasets) == 1:
            return datasets[0]
        return datasets


def dataset_provider(
    plan: Plan, *, create_attention_mask: bool = True, full_validation: bool = False
) -> DatasetProvider:
    """Give a plan's data to Megatron's own `pretrain`, which must run with `--dataloader-type single`.

    Args:
        plan: The data of the run.
        create_attention_mask: Whether samples have a dense `attention_mask`. It must agree with Megatron's
            `--no-create-attention-mask-in-dataloader`.
        full_validation: Whether validation sees every token once. It must agree with Megatron's `--full-validation`.

    Returns:
        A callable `provider(sizes, vp_stage=None)`, to pass in place of `train_valid_test_datasets_provider`.
    """
    return DatasetProvider(plan, create_attention_mask, full_validation)


def _check_dataloader_type() -> None:
    """Look at Megatron's flags, if its training package is in use. It is not part of every install."""
    flags = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    kind = getattr(flags, "dataloader_type", None)
    if kind not in (None, "single"):
        raise ConfigError(f"a plan's datasets are shuffled already, and need --dataloader-type single, not {kind}.")
