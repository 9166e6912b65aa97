"""What a GPU's kernels keep. On the `meta` device torch would take its plainest form of each, which keeps far more."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, TypeAlias

import torch
from megatron.core import parallel_state
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer.enums import AttnBackend
from torch.nn import functional

from megatron_ext.kernels import kernel as our_kernels
from megatron_ext.kernels.linear import _add_widened_product
from megatron_ext.mcore.model.attention import Attention
from megatron_ext.mcore.runtime.fake.collectives import Collectives
from megatron_ext.mcore.runtime.fake.device import FakeDevice
from megatron_ext.mcore.runtime.fake.patching import replace_everywhere

Kernels: TypeAlias = Literal["te", "local", "cpu"]
"""Those of a back end on a GPU, or those of CPU ranks."""

aten = torch.ops.aten
_for_good = ExitStack()


def install(kernels: Kernels, device: FakeDevice, collectives: Collectives) -> None:
    """For the rest of the process."""
    _for_good.enter_context(our_kernels.intercepted(functools.partial(_run_ours, device)))
    if kernels == "cpu":
        _replace(functional, "scaled_dot_product_attention", _cpu_attention)
        return
    _replace(functional, "scaled_dot_product_attention", _attention)
    _replace(functional, "dropout", _dropout)
    _replace(functional, "rms_norm", lambda hidden, _shape, weight=None, eps=None: _RMSNorm.apply(hidden, weight))
    unfused_rope = rope_utils._apply_rotary_pos_emb_bshd

    def as_one_kernel(function: Any) -> Callable[..., Any] | None:
        if kernels == "te" and function is unfused_rope:
            return lambda hidden, *_, **__: _Rope.apply(hidden)
        if uncompiled := getattr(function, "_torchdynamo_orig_callable", None):  # Megatron's `jit_fuser`
            return _fused(uncompiled, device)
        return None

    replace_everywhere(as_one_kernel)
    if kernels == "te":
        _replace(Attention, "forward", functools.partialmethod(_engines_attention, collectives))
        _replace(torch.optim.SGD, "step", _fused(torch.optim.SGD.step, device))


def _run_ours(device: FakeDevice, kernel: our_kernels.Kernel[..., Any], args: tuple[Any, ...]) -> Any:
    """In the form that a recent GPU would run."""
    if not kernel.is_fast_for(args):
        return kernel.plain(*args)
    if kernel.fast is None:
        return device.run_as_one(kernel.plain, *args)
    if kernel is _add_widened_product:  # it allocates nothing, and not every torch can work out its shapes
        return device.work.count(0)
    try:
        return kernel.fast(*args)
    except (RuntimeError, AttributeError, NotImplementedError):
        return kernel.plain(*args)


def _replace(owner: object, name: str, stand_in: object) -> None:
    setattr(owner, name, stand_in)


def _fused(function: Callable[..., Any], device: FakeDevice) -> Callable[..., Any]:
    return lambda *args, **kwargs: device.run_as_one(function, *args, **kwargs)


def _dropout(hidden: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """It keeps a byte for each element."""
    if not (p and training):
        return hidden
    return torch.native_dropout(hidden, p, True)[0]


class _Rope(torch.autograd.Function):
    """Transformer Engine's keeps only the angles, which all layers share."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor) -> torch.Tensor:
        return hidden.new_empty(hidden.shape)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.new_empty(gradient.shape)


class _RMSNorm(torch.autograd.Function):
    """It keeps its input, and one number for each token."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(hidden, weight, hidden.new_empty(hidden.shape[:-1], dtype=torch.float32))
        return hidden.new_empty(hidden.shape)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden, weight, _ = context.saved_tensors
        return hidden.new_empty(hidden.shape), torch.empty_like(weight)


class _FlashAttention(torch.autograd.Function):
    """It keeps its inputs, its output and one number for each query. Tensors are [token, ..., head, width].

    The backward pass adds the queries' gradient up in fp32. `passed_on` is told of what a ring of ranks sends.
    """

    @staticmethod
    def forward(
        context: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, passed_on: Callable[[int], None]
    ) -> torch.Tensor:
        output = query.new_empty((*query.shape[:-1], value.shape[-1]))
        context.save_for_backward(query, key, value, output, query.new_empty(query.shape[:-1], dtype=torch.float32))
        context.passed_on = passed_on
        passed_on((key.numel() + value.numel()) * key.itemsize)
        return output

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, _, _ = context.saved_tensors
        context.passed_on(2 * (key.numel() + value.numel()) * key.itemsize)  # these, and their gradients
        _accumulator = query.new_empty(query.shape, dtype=torch.float32)
        return *(each.new_empty(each.shape) for each in (query, key, value)), None


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    """In place of torch's, which has [row, head, position, width] and puts its output out position by position."""
    inputs = [each.transpose(1, 2) for each in (query, key, value)]
    output: torch.Tensor = _FlashAttention.apply(*inputs, lambda _: None)
    return output.transpose(1, 2)


def _cpu_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object, **__: object) -> Any:
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, True)[0]


def _engines_attention(
    self: Attention,
    collectives: Collectives,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *_: object,
    **__: object,
) -> torch.Tensor:
    """Transformer Engine's. Under context parallelism a rank keeps only its own keys, and passes them round a ring."""
    if len({id(each.untyped_storage()) for each in (query, key, value)}) > 1:  # it takes them all in one, or all apart
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    is_unfused = self.config.attention_backend == AttnBackend.unfused or query.dtype == torch.float32
    if is_unfused and query.dim() == 4 and self.config.context_parallel_size == 1:
        return _unfused_attention(query, key, value, self.dropout * self.training)
    ring = parallel_state.get_context_parallel_group()
    output: torch.Tensor = _FlashAttention.apply(
        query, key, value, lambda size: collectives.count(ring, size * (ring.size() - 1))
    )
    return output.flatten(-2)


def _unfused_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float) -> torch.Tensor:
    """It keeps the weights of every query for every key, before and after dropout."""
    length, rows, heads, _ = query.shape
    if key.shape[2] < heads:
        key, value = (each.repeat_interleave(heads // each.shape[2], 2) for each in (key, value))
    query, key, value = (each.flatten(1, 2).transpose(0, 1) for each in (query, key, value))
    weights = _dropout(torch.bmm(query, key.mT).softmax(-1), dropout)
    return torch.bmm(weights, value).transpose(0, 1).reshape(length, rows, -1)
