"""Megatron's linear layers and embedding, computed by our kernels. `fast` turns a built model's into these."""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding

from megatron_ext.kernels import fp8
from megatron_ext.kernels import linear as kernels

Tensor = torch.Tensor

_IS_ANNOUNCED = "megatron_ext_announces_gradient"


def gradient_buffer(weight: Tensor, fusion: bool) -> Tensor | None:
    """Where a kernel adds the weight's gradient. None if autograd is to get it."""
    if not (fusion and weight.requires_grad and weight.is_leaf and hasattr(weight, "main_grad")):
        return None
    if not hasattr(weight, _IS_ANNOUNCED):
        setattr(weight, _IS_ANNOUNCED, True)
        weight.register_hook(partial(_announce, weight, weight.new_zeros(()).expand(weight.shape)))
    buffer: Tensor = weight.main_grad
    return buffer


def _announce(weight: Tensor, zeros: Tensor, gradient: Tensor | None) -> None:
    """Megatron's DDP insists on a `grad`, and adds it to the buffer unless it is marked.

    Only the stand-in is marked, so a gradient from any other use of the weight still counts.
    """
    vars(weight).update(grad_added_to_main_grad=gradient is None, zero_out_wgrad=False)
    if gradient is None:
        weight.grad = zeros


class _Product:
    """Both of Megatron's linear layers leave their product, and the messages that overlap it, to one method."""

    fp8_recipe: fp8.Recipe | None = None

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any) -> Any:
        if torch.is_autocast_enabled(input.device.type.replace("meta", "cuda")) or settings.get("output_dtype"):
            settings["gradient_accumulation_fusion"] = False
            return super()._forward_impl(input, weight, bias=bias, **settings)  # type: ignore[misc]
        columns = None
        if settings["sequence_parallel"] or settings["allreduce_dgrad"]:
            columns = kernels.Columns(settings["tp_group"], settings["sequence_parallel"])
        buffer = gradient_buffer(weight, settings["gradient_accumulation_fusion"])
        return kernels.linear(input, weight, bias, buffer, columns, self.fp8_recipe)


class ColumnLinear(_Product, ColumnParallelLinear):  # type: ignore[misc]
    """Each tensor-parallel rank has some of the outputs."""


class RowLinear(_Product, RowParallelLinear):  # type: ignore[misc]
    """Each tensor-parallel rank has some of the inputs."""


class Embedding(VocabParallelEmbedding):  # type: ignore[misc]
    """Its backward pass touches only the rows of the tokens that it has seen."""

    def forward(self, tokens: Tensor) -> Any:
        buffer = gradient_buffer(self.weight, True)
        if self.tp_group.size() == 1:
            rows = kernels.embedding(tokens, self.weight, buffer)
        else:
            # Other ranks' tokens are spread over all rows, as a GPU adds the gradients of one row one by one.
            rows = kernels.embedding(tokens % len(self.weight), self.weight, buffer)
            rows = rows.masked_fill((tokens // len(self.weight) != self.tp_group.rank())[..., None], 0)
        if self.reduce_scatter_embeddings:
            sequence_first = rows.transpose(0, 1).contiguous()
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(sequence_first, group=self.tp_group)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(rows, group=self.tp_group)
