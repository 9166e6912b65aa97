"""Faults in dense layers."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import mappings
from megatron.core.transformer import TransformerConfig, torch_norm

from megatron_ext.mcore.runtime.workarounds.registry import T, up_to, wrap


@up_to(0, 21)
def sequence_parallel_torch_norm() -> None:
    """Megatron's own local layers refuse sequence parallelism, though their norms only lack a mark on each weight."""

    @wrap(torch_norm.WrappedTorchNorm, "__new__")
    def build_and_mark(
        original: Callable[..., torch.nn.Module], cls: type, config: TransformerConfig, *args: Any, **kwargs: Any
    ) -> torch.nn.Module:
        plain = copy.copy(config)
        plain.sequence_parallel = False
        norm = original(cls, plain, *args, **kwargs)
        for parameter in norm.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel
        return norm


@up_to(0, 18)
def strided_tensor_not_reduced() -> None:
    """The sum over tensor-parallel ranks is thrown away if the tensor, or its gradient, is not contiguous."""

    @wrap(mappings, "_reduce")
    def contiguous_first(original: Callable[..., T], tensor: torch.Tensor, group: dist.ProcessGroup) -> T:
        if group is not None and group.size() > 1:
            tensor = tensor.contiguous()
        return original(tensor, group)
