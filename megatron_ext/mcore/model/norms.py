"""The local back end's norms."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import TransformerConfig

from megatron_ext.errors import ConfigError
from megatron_ext.kernels import norm as kernels

Tensor = torch.Tensor
BiasDropoutAdd: TypeAlias = Callable[[tuple[Tensor, Tensor | None], Tensor, float], Tensor]


class Norm(torch.nn.Module):
    """LayerNorm or RMSNorm, as the configuration says. It takes the arguments of Megatron's norms."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: object) -> None:
        super().__init__()
        if config.normalization not in ("LayerNorm", "RMSNorm"):
            raise ConfigError("the local back end has LayerNorm and RMSNorm.")
        self.eps = eps
        self.offset = int(config.layernorm_zero_centered_gamma)
        self.weight = torch.nn.Parameter(torch.full((hidden_size,), 1 - self.offset, dtype=config.params_dtype))
        self.bias = torch.nn.Parameter(torch.zeros_like(self.weight)) if config.normalization == "LayerNorm" else None
        for parameter in self.parameters():
            # Megatron sums the gradients of the parameters that have this mark over the tensor-parallel ranks.
            vars(parameter)["sequence_parallel"] = config.sequence_parallel
        self._ahead: tuple[Tensor, Tensor] | None = None  # the next input, and its norm

    def forward(self, hidden: Tensor) -> Tensor:
        ahead, self._ahead = self._ahead, None
        if ahead and ahead[0] is hidden:
            return ahead[1]
        return kernels.normalize(hidden, kernels.Norm(self.weight, self.bias, self.eps, self.offset))

    def for_a_kernel(self) -> kernels.Norm:
        """For use outside `forward`. With `overlap_param_gather`, Megatron waits for the parameters in a hook."""
        for hook in self._forward_pre_hooks.values():
            if getattr(hook, "__module__", "").startswith("megatron."):
                hook(self, ())
        return kernels.Norm(self.weight, self.bias, self.eps, self.offset)

    def bias_dropout_add(self, training: bool, fused: bool) -> BiasDropoutAdd:
        """For the residual connection just before this norm, in place of Megatron's `get_bias_dropout_add`.

        It computes the norm in the same pass as the sum. `forward` then only hands that over.
        """

        def add(branch_and_bias: tuple[Tensor, Tensor | None], residual: Tensor, dropout: float) -> Any:
            branch, bias = branch_and_bias
            if not fused or (training and dropout) or branch.dtype != residual.dtype:
                return get_bias_dropout_add(training, fused)(branch_and_bias, residual, dropout)
            self._ahead = kernels.add_and_normalize(residual, branch, bias, self.for_a_kernel())
            return self._ahead[0]

        return add
