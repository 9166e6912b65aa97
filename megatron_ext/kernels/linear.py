"""Linear layers and embeddings that add their weight's gradient straight to a buffer, and never hold it by itself."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron_ext.kernels import fp8
from megatron_ext.kernels.kernel import fast_form_of

Tensor = torch.Tensor


class Columns(NamedTuple):
    """The ranks over which a layer's outputs are split. Each has a part of the input's gradient, so they sum it.

    With `sequence_parallel`, each also has only a part of the input's first axis.
    """

    group: dist.ProcessGroup
    sequence_parallel: bool


def linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    buffer: Tensor | None = None,
    columns: Columns | None = None,
    recipe: fp8.Recipe | None = None,
) -> Tensor:
    """`inputs @ weight.T + bias`, in fp8 if there is a `recipe`."""
    output: Tensor = _Linear.apply(inputs, weight, bias, buffer, columns, recipe)
    return output


def embedding(tokens: Tensor, weight: Tensor, buffer: Tensor | None) -> Tensor:
    output: Tensor = _Embedding.apply(tokens, weight, buffer)
    return output


def takes_gradient(buffer: Tensor | None) -> bool:
    """In a backward pass. `torch.autograd.grad` must get the gradient itself, and leave the buffer alone."""
    return buffer is not None and torch.autograd._is_checkpoint_valid()


def _add_product(buffer: Tensor, left: Tensor, right: Tensor) -> None:
    buffer.add_(left @ right)


@fast_form_of(_add_product)
def _add_widened_product(buffer: Tensor, left: Tensor, right: Tensor) -> None:
    torch.addmm(buffer, left, right, out_dtype=buffer.dtype, out=buffer)


def _add_rows(buffer: Tensor, places: Tensor, rows: Tensor) -> None:
    buffer.index_add_(0, places, rows.to(buffer.dtype))


@fast_form_of(_add_rows)
def _add_sorted_rows(buffer: Tensor, places: Tensor, rows: Tensor) -> None:
    """On a GPU this adds in a fixed order, and `index_add_` does not."""
    buffer.index_put_((places,), rows.to(buffer.dtype), accumulate=True)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tokens: Tensor, weight: Tensor, buffer: Tensor | None) -> Tensor:
        context.save_for_backward(tokens)
        context.buffer, context.shape = buffer, weight.shape
        return torch.nn.functional.embedding(tokens, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor | None, None]:
        (tokens,) = context.saved_tensors
        dense = None if takes_gradient(context.buffer) else gradient.new_zeros(context.shape)
        _add_sorted_rows(context.buffer if dense is None else dense, tokens.flatten(), gradient.flatten(0, -2))
        return None, dense, None


def _gather(inputs: Tensor, columns: Columns | None) -> tuple[Tensor, dist.Work | None]:
    """Begin to fetch the whole sequence."""
    if not (columns and columns.sequence_parallel):
        return inputs, None
    whole = inputs.new_empty(len(inputs) * columns.group.size(), *inputs.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, inputs.contiguous(), columns.group, async_op=True)


def _reduce(gradient: Tensor, columns: Columns | None) -> tuple[Tensor, dist.Work | None]:
    """Begin to sum the input's gradient."""
    if not columns:
        return gradient, None
    if not columns.sequence_parallel:
        return gradient, dist.all_reduce(gradient, group=columns.group, async_op=True)
    own = gradient.new_empty(len(gradient) // columns.group.size(), *gradient.shape[1:])
    return own, dist.reduce_scatter_tensor(own, gradient, group=columns.group, async_op=True)


def _wait(work: dist.Work | None) -> None:
    if work is not None:
        work.wait()


class _Linear(torch.autograd.Function):
    """In the backward pass, each of the two products runs while a message is under way."""

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        buffer: Tensor | None,
        columns: Columns | None,
        recipe: fp8.Recipe | None,
    ) -> Tensor:
        whole, gathering = _gather(inputs, columns)
        _wait(gathering)
        tokens = whole.flatten(0, -2)
        kept, scale = inputs, None
        if recipe:
            small, transposed = fp8.cast(tokens, fp8.E4M3)
            output = fp8.product(small, fp8.cast_weight(weight)[0], inputs.dtype)
            if bias is not None:
                output += bias
            if recipe.for_weight_gradients and whole is inputs:
                kept, scale = transposed
        else:
            output = torch.nn.functional.linear(tokens, weight, bias)
        context.save_for_backward(weight, kept if weight.requires_grad else None, scale)
        context.settings = buffer, columns, recipe
        # No view, which autograd would not let the caller change in place.
        unflattened: Tensor = torch.ops.aten._unsafe_view(output, (*whole.shape[:-1], len(weight)))
        return unflattened

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, kept, scale = context.saved_tensors
        buffer, columns, recipe = context.settings
        whole, gathering = (None, None) if kept is None else _gather(kept, columns)
        rows = gradient.flatten(0, -2)
        if recipe:
            small, transposed = fp8.cast(rows, recipe.gradient_dtype)
            of_inputs = fp8.product(small, fp8.cast_weight(weight)[1], rows.dtype)
        else:
            of_inputs = rows @ weight
        _wait(gathering)
        of_inputs, reducing = _reduce(of_inputs.unflatten(0, gradient.shape[:-1]), columns)

        of_weight = None
        if whole is not None and recipe and recipe.for_weight_gradients:
            inputs = fp8.cast(whole.flatten(0, -2), fp8.E4M3)[1] if scale is None else fp8.Scaled(whole, scale)
            of_weight = fp8.product(transposed, inputs, weight.dtype)
        elif whole is not None:
            of_weight = _weight_gradient(rows, whole.flatten(0, -2), buffer)
        of_bias = rows.sum(0) if context.needs_input_grad[2] else None
        _wait(reducing)
        return of_inputs, of_weight, of_bias, None, None, None


def _weight_gradient(gradient: Tensor, inputs: Tensor, buffer: Tensor | None) -> Tensor | None:
    """None if it has been added to the buffer."""
    if buffer is None or not takes_gradient(buffer):
        return gradient.t() @ inputs
    if buffer.dtype == gradient.dtype:
        buffer.addmm_(gradient.t(), inputs)
    else:
        _add_widened_product(buffer, gradient.t(), inputs)
    return None
