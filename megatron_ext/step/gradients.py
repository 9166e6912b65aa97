"""What differs between plain, DDP and FSDP modules: who reduces gradients, when, and who holds which part."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, ShardingStrategy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

_ShardGroups: TypeAlias = tuple[dist.ProcessGroup, ...]
"""The groups over which a parameter is sharded. It is empty for a parameter that each rank holds whole."""

_Gradients: TypeAlias = tuple[torch.Tensor | None, ...]


class Replicas:
    """The ranks that train one model on different data. A module without a wrapper is alone.

    Attributes:
        group: Those ranks; None stands for the default group.
        size: How many they are.
        rank: This rank's number among them.
        device: Where a tensor must be for a collective in that group.
        is_sharded: Whether FSDP shards the weights, so that every forward and backward pass is a collective.
    """

    def __init__(self, model: torch.nn.Module, group: dist.ProcessGroup | None) -> None:
        modules = list(model.modules())
        self._ddp = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self._fsdp1 = [module for module in modules if isinstance(module, FullyShardedDataParallel)]
        self._fsdp2: list[FSDPModule] = [module for module in modules if isinstance(module, FSDPModule)]
        self.is_sharded = bool(self._fsdp1) or bool(self._fsdp2)
        if group is None and self._ddp:
            group = self._ddp[0].process_group
        self.group = group
        self.size = 1
        self.rank = 0
        if self._ddp or self.is_sharded:
            self.size = dist.get_world_size(group)
            self.rank = dist.get_rank(group)
        self.device = next(model.parameters()).device
        if self.size > 1 and dist.get_backend(group) == "nccl":  # the parameters may be offloaded to the CPU
            self.device = torch.device("cuda", torch.cuda.current_device())

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within this block, gradients accumulate on each rank without being reduced."""
        with ExitStack() as stack:
            for ddp in self._ddp:
                stack.enter_context(ddp.no_sync())
            for fsdp1 in self._outermost_fsdp1():
                stack.enter_context(fsdp1.no_sync())
            for fsdp2 in self._fsdp2:
                fsdp2.set_requires_gradient_sync(False, recurse=False)
                stack.callback(fsdp2.set_requires_gradient_sync, True, recurse=False)
            yield

    def _outermost_fsdp1(self) -> list[FullyShardedDataParallel]:
        """FSDP1 allows `no_sync` only on a wrapper that is in no other."""
        inner: set[int] = set()
        for wrapper in self._fsdp1:
            inner.update(id(module) for module in wrapper.modules() if module is not wrapper)
        return [wrapper for wrapper in self._fsdp1 if id(wrapper) not in inner]

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over the replicas, in place."""
        if self.size > 1:
            dist.all_reduce(values, group=self.group)
        return values

    def gradient_norms(self, optimizers: list[torch.optim.Optimizer]) -> list[float]:
        """Each optimizer's gradient norm over the whole model, the same on every rank. NaN becomes infinity."""
        squares = self._zeros(len(optimizers))
        for groups, part in self._local_squares(optimizers).items():
            for group in groups:
                dist.all_reduce(part, group=group)
            squares += part
        agreed = self.total(squares) / self.size  # the replicas should be equal; their mean is so to the last bit
        norms = []
        for norm in agreed.sqrt().tolist():
            if math.isnan(norm):
                norm = math.inf
            norms.append(norm)
        return norms

    def _local_squares(self, optimizers: list[torch.optim.Optimizer]) -> dict[_ShardGroups, torch.Tensor]:
        """For each way of sharding, the sum of this rank's squared gradient values for each optimizer."""
        fsdp1_groups = self._fsdp1_shard_groups()
        squares: dict[_ShardGroups, torch.Tensor] = {}
        for number, optimizer in enumerate(optimizers):
            for parameter in _parameters(optimizer):
                groups = fsdp1_groups.get(id(parameter))
                if groups is None:
                    groups = _dtensor_shard_groups(parameter)
                if groups not in squares:  # even without a gradient here, as all ranks must make the same collectives
                    squares[groups] = self._zeros(len(optimizers))
                values = local_gradient(parameter)
                if values is not None:
                    norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
                    squares[groups][number] += norm.to(self.device, torch.float64).square()
        return squares

    def _fsdp1_shard_groups(self) -> dict[int, _ShardGroups]:
        """By a parameter's id. An optimizer holds FSDP1's flat parameters or, with `use_orig_params`, their parts."""
        groups: dict[int, _ShardGroups] = {}
        for wrapper in self._fsdp1:
            if wrapper.sharding_strategy == ShardingStrategy.NO_SHARD:
                continue
            for flat in wrapper.params:
                parameters = [flat]
                if flat._params is not None:
                    parameters.extend(flat._params)
                for parameter in parameters:
                    groups[id(parameter)] = (wrapper.process_group,)  # type: ignore[assignment]
        return groups

    def _zeros(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.float64, device=self.device)


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _dtensor_shard_groups(parameter: torch.Tensor) -> _ShardGroups:
    if not isinstance(parameter, DTensor):
        return ()
    groups = []
    for dimension, placement in enumerate(parameter.placements):
        if not placement.is_replicate():
            groups.append(parameter.device_mesh.get_group(dimension))
    return tuple(groups)


def local_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """A dense view of this rank's values of a parameter's gradient, if it has one."""
    if parameter.grad is None:
        return None
    if parameter.grad.is_sparse:
        parameter.grad = parameter.grad.coalesce()  # repeated indices must be summed before they are squared
        return parameter.grad._values()
    if isinstance(parameter.grad, DTensor) and isinstance(parameter, DTensor):
        if parameter.grad.placements != parameter.placements:  # partial sums, as under sequence parallelism
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        return parameter.grad.to_local()
    return parameter.grad


def scale_gradients(optimizer: torch.optim.Optimizer, factor: float) -> None:
    """Multiply the gradients of an optimizer's parameters in place."""
    for parameter in _parameters(optimizer):
        values = local_gradient(parameter)
        if values is not None:
            values.mul_(factor)


def backward_with_zero_gradients(loss: torch.Tensor) -> None:
    """A backward pass that adds nothing, and only takes part in the other ranks' collectives.

    Multiplying the loss by 0 would not do: a mean over nothing is NaN, and so is 0 times that.
    """
    with ExitStack() as hooks:
        for node in _gradient_accumulators(loss):
            hooks.enter_context(node.register_prehook(_zeros_like_each))
        loss.backward()


def _gradient_accumulators(loss: torch.Tensor) -> Iterator[torch.autograd.graph.Node]:
    """The leaves of the autograd graph, each of which adds to one parameter's gradient."""
    waiting = [loss.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting.extend(parent for parent, _ in node.next_functions)
        if not node.next_functions:
            yield node


def _zeros_like_each(gradients: _Gradients) -> _Gradients:
    zeros = list(gradients)
    for index, gradient in enumerate(gradients):
        if gradient is not None:
            zeros[index] = torch.zeros_like(gradient)
    return tuple(zeros)
