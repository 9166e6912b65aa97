"""`train_step`: one update of a plain torch module from a batch that is too large to run at once."""

import math
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megatron_ext.errors import ConfigError, whole
from megatron_ext.step import nested
from megatron_ext.step.gradients import Replicas, discarding, local_gradients
from megatron_ext.step.metric_sums import MetricSums, mean
from megatron_ext.step.policy import StepPolicy, Update, by_name

_tallies: weakref.WeakKeyDictionary[torch.nn.Module, MetricSums] = weakref.WeakKeyDictionary()
_default_policies: weakref.WeakKeyDictionary[torch.optim.Optimizer, StepPolicy] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class TrainStepResult:
    """Over the whole batch of all ranks. `metrics` has the loss too."""

    loss: float
    metrics: dict[str, float]
    samples: int
    updates: dict[str, Update]


def train_step(
    model: torch.nn.Module,
    batch: Any,
    loss_fn: Callable[[torch.nn.Module, Any], Any],
    optimizer: torch.optim.Optimizer | Mapping[str, torch.optim.Optimizer],
    *,
    micro_batch_size: int,
    policy: StepPolicy | Mapping[str, StepPolicy] | None = None,
    scaler: Any = None,
    count: Callable[[Any], Any] | None = None,
    group: Any = None,
) -> TrainStepResult:
    """`loss_fn(model, microbatch)` returns a mean loss, or that and a dict of mean metrics.

    Each microbatch weighs as much as its rows, or as `count(microbatch)` if the mean is over something else, such as
    tokens. `group` holds the ranks that train on different data, if it is not DDP's own or the default one.
    """
    optimizers, given = by_name(optimizer, policy)
    policies = {
        name: given.get(name) or _default_policies.setdefault(each, StepPolicy()) for name, each in optimizers.items()
    }
    replicas, rows, size = Replicas(model, group), nested.count_rows(batch), whole("micro_batch_size", micro_batch_size)
    work, samples, total = _share_out(replicas, batch, rows, size, count)
    tally = _tallies.setdefault(model, MetricSums(replicas.device, replicas.group, replicas.size > 1))
    tally.clear()
    for each in optimizers.values():
        each.zero_grad()
    for number, (microbatch, weight) in enumerate(work, 1):
        with replicas.holding_back(number < len(work)):
            loss, metrics = _loss_and_metrics(loss_fn(model, microbatch))
            for name, value in {**metrics, "loss": loss}.items():
                tally.add_mean(name, value, weight)
            share = loss * (weight * replicas.size / total)
            with nullcontext() if weight else discarding(share):
                (scaler.scale(share) if scaler else share).backward()
    updates = _update(replicas, optimizers, policies, scaler if scaler and scaler.is_enabled() else None)
    means = {name: mean(*pair) for name, pair in tally.reduce().items()}
    return TrainStepResult(means["loss"], means, samples, updates)


def _loss_and_metrics(result: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
    loss, metrics = result if isinstance(result, tuple | list) and len(result) == 2 else (result, {})
    if not isinstance(loss, torch.Tensor) or not isinstance(metrics, Mapping):
        raise ConfigError(f"loss_fn returns a loss, or a loss and a dict of metrics; got {result!r:.80}.")
    return loss, metrics


def _share_out(
    replicas: Replicas, batch: Any, rows: int, size: int, count: Callable[[Any], Any] | None
) -> tuple[list[tuple[Any, float]], int, float]:
    """This rank's (microbatch, count) pairs, and the rows and the count of all ranks."""
    parts = [
        (nested.cut(batch, slice(start, start + size), rows), min(size, rows - start)) for start in range(0, rows, size)
    ]
    work = [(part, float(count(part) if count else length)) for part, length in parts]
    work = [each for each in work if each[1]] or work[:1]  # the other ranks wait for one pass at least
    table = torch.zeros(replicas.size, 3, dtype=torch.float64)
    table[dist.get_rank(replicas.group) if replicas.size > 1 else 0] = torch.tensor(
        [rows, sum(weight for _, weight in work), len(work)], dtype=torch.float64
    )
    all_rows, counts, passes = replicas.total(table.to(replicas.device)).T.tolist()
    if not min(all_rows) or not sum(counts) > 0:
        raise ConfigError(f"every rank needs a row, and the batch a count above 0; got {all_rows} and {counts}.")
    if replicas.fsdp1 or replicas.fsdp2:  # each forward pass gathers weights, so all ranks must make equally many
        work += [(work[-1][0], 0.0)] * (int(max(passes)) - len(work))
    return work, int(sum(all_rows)), sum(counts)


@torch.no_grad()
def _update(
    replicas: Replicas, optimizers: dict[str, torch.optim.Optimizer], policies: dict[str, StepPolicy], scaler: Any
) -> dict[str, Update]:
    """Unscale, measure, agree across ranks, clip, step."""
    for optimizer in optimizers.values() if scaler else ():
        scaler.unscale_(optimizer)
    norms, updates = replicas.norms(list(optimizers.values())), {}
    for (name, optimizer), norm in zip(optimizers.items(), norms, strict=True):
        updates[name] = update = policies[name].decide(norm)
        found = scaler._found_inf_per_device(optimizer) if scaler else {}
        for flag in found.values() if math.isinf(norm) else ():
            flag.fill_(1)  # it may be another rank's shard that overflowed, and all scales must fall alike
        if not update.skipped:
            for _, values in local_gradients(optimizer) if update.clip_factor < 1 else ():
                values.mul_(update.clip_factor)
            scaler.step(optimizer) if found else optimizer.step()
    if scaler:
        scaler.update()
    return updates
