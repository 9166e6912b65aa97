"""A plan's data as datasets in the contract of Megatron's `pretrain`."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from megatron.core.datasets.utils import Split
from torch.utils.data import Dataset

from megatron_ext.data.full_pass import FullPass
from megatron_ext.data.masks import Masks
from megatron_ext.data.source import Readable, Source
from megatron_ext.errors import ConfigError
from megatron_ext.plan import Plan


@dataclass
class Positions(Dataset[Any]):
    """Item n is the sample at position n, so Megatron's in-order sampler resumes at the right place."""

    data: Readable
    masks: Masks
    size: int
    index_split: Any

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        if any(not 0 <= index < self.size for index in indices):
            raise IndexError(f"the dataset has samples 0 to {self.size - 1}.")
        samples = self.data.samples(list(indices), self.masks)
        return [{key: value for key, value in sample.items() if key != "cu_seqlens"} for sample in samples]


def dataset_provider(
    plan: Plan, *, create_attention_mask: bool = True, full_validation: bool = False
) -> Callable[..., Any]:
    """`provider(sizes, vp_stage=None)`, for the "single" loader. The options must equal Megatron's flags."""

    def dataset(data: Source, size: int | None, split: Any) -> Positions:
        if data.masks.reset_attention_mask and not create_attention_mask:
            raise ConfigError(
                "in Megatron's scripts, reset_attention_mask works only through the dense attention mask."
            )
        masks = replace(data.masks, create_attention_mask=create_attention_mask)
        if full_validation and split == Split.valid:
            return Positions(whole := FullPass(data), masks, len(whole), split)
        # Megatron asks for too few samples after a resume with other settings, and positions run on for ever.
        return Positions(data, masks, data.limit or max(size or 0, 2**48), split)

    def datasets(sets: Mapping[str, Source], size: int | None, split: Any) -> Any:
        if len(sets) > 1 and not (full_validation and split == Split.valid):
            raise ConfigError(
                "Megatron's loop takes one test set, and several validation sets only with --full-validation."
            )
        built = [dataset(data, size, split) for data in sets.values()]
        return built if len(built) > 1 else next(iter(built), None)

    def provider(sizes: list[int | None], vp_stage: int | None = None) -> tuple[Any, Any, Any]:
        flags = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
        if (kind := getattr(flags, "dataloader_type", None)) not in (None, "single"):
            raise ConfigError(f"a plan's datasets are shuffled already, and need --dataloader-type single, not {kind}.")
        train = dataset(plan.data, sizes[0], Split.train)
        return train, datasets(plan.valid, sizes[1], Split.valid), datasets(plan.test, sizes[2], Split.test)

    vars(provider)["is_distributed"] = True  # building costs nothing, and every rank then knows the lengths
    return provider
