"""Reading what a loss function returns for one microbatch.

Megatron's contract has two forms, `(summed loss, tokens, metrics)` and `(mean loss, metrics)`. Both become a
`LossResult`. Nothing here reads a tensor's value on the host, as that would stall the device at every microbatch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from megatron_ext.mcore.schedule.microbatches import Microbatch, tokens_in
from megatron_ext.parallel import World
from megatron_ext.step.metric_sums import MetricSums, Scalar

Metric: TypeAlias = Scalar | Sequence[Scalar]
"""A mean, or Megatron's pair of a sum and a count."""

Metrics: TypeAlias = Mapping[str, Metric]
LossTuple: TypeAlias = tuple[torch.Tensor, Scalar, Metrics] | tuple[torch.Tensor, Metrics]
LossFunction: TypeAlias = Callable[[torch.Tensor], LossTuple]

LOSS = " loss"
"""The loss's name among the step's sums. The space keeps it apart from a metric that the user calls "loss"."""


@dataclass(slots=True)
class LossResult:
    """The loss of one microbatch.

    Attributes:
        loss: The loss as the function returned it.
        is_mean: Whether that is a mean over the tokens, and not their sum.
        tokens: How many tokens the loss covers.
        metrics: The function's metrics.
    """

    loss: torch.Tensor
    is_mean: bool
    tokens: Scalar
    metrics: Metrics

    def summed_loss(self) -> torch.Tensor:
        if self.is_mean:
            return self.loss * self.tokens
        return self.loss


def read_loss(world: World, returned: LossTuple, batch: Microbatch, expected_tokens: Scalar) -> LossResult:
    """Bring either form into one. A mean covers the tokens that `batch` shows, or else `expected_tokens`."""
    if len(returned) == 2:
        loss, metrics = returned
        tokens = _tokens_under_mean(world, batch, expected_tokens)
        return LossResult(loss, is_mean=True, tokens=tokens, metrics=metrics)
    return LossResult(returned[0], is_mean=False, tokens=returned[1], metrics=returned[-1])


def _tokens_under_mean(world: World, batch: Microbatch, expected_tokens: Scalar) -> torch.Tensor:
    tokens: Scalar | None = tokens_in(batch)
    if tokens is None:
        tokens = expected_tokens
    agreed = torch.as_tensor(tokens).to(world.device, torch.float64, copy=True)
    # In Megatron's scripts only tensor rank 0 has an iterator, and its whole group must weigh the loss alike.
    world.broadcast_batch(agreed)
    return agreed


def zero_gradient_if_empty(output: torch.Tensor, result: LossResult) -> None:
    """Keep a fully masked microbatch out of the gradient: its mean is NaN, and so is 0 times that mean's gradient."""
    if result.is_mean and output.requires_grad:
        has_tokens = torch.as_tensor(result.tokens > 0)
        output.register_hook(lambda gradient: torch.where(has_tokens, gradient, 0))


def record_loss(sums: MetricSums, result: LossResult) -> None:
    """Add a microbatch's loss and metrics to the step's sums, each with its weight."""
    if result.is_mean:
        sums.add_mean(LOSS, result.loss, result.tokens)
    else:
        sums.add(LOSS, result.loss, result.tokens)
    for name, value in result.metrics.items():
        _record_metric(sums, name, value, result)


def _record_metric(sums: MetricSums, name: str, value: Metric, result: LossResult) -> None:
    is_tensor_pair = isinstance(value, torch.Tensor) and value.shape == (2,)
    is_plain_pair = isinstance(value, tuple | list) and len(value) == 2
    if is_tensor_pair or is_plain_pair:
        total, count = value  # type: ignore[misc]
        sums.add(name, total, count)
        return
    if not result.is_mean and isinstance(value, torch.Tensor) and value.numel() == 1:
        # Scripts often report the summed loss itself as a metric. That one becomes a mean; any other is one already.
        value = value.detach().to(result.loss.device)
        value = torch.where(value == result.loss, value.double() / result.tokens, value)
    sums.add_mean(name, value, result.tokens)
