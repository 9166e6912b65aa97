"""What differs between plain, DDP and FSDP modules: who reduces gradients, when, and who holds which part."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, ShardingStrategy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel


class Replicas:
    """The ranks that train one model on different data. A module without a wrapper is alone."""

    def __init__(self, model: torch.nn.Module, group: Any) -> None:
        modules = list(model.modules())
        self.ddp = [each for each in modules if isinstance(each, DistributedDataParallel)]
        self.fsdp1 = [each for each in modules if isinstance(each, FullyShardedDataParallel)]
        self.fsdp2: list[Any] = [each for each in modules if isinstance(each, FSDPModule)]
        self.group = self.ddp[0].process_group if self.ddp and group is None else group
        self.size = dist.get_world_size(self.group) if self.ddp or self.fsdp1 or self.fsdp2 else 1
        self.device = next(model.parameters()).device
        if self.size > 1 and dist.get_backend(self.group) == "nccl":  # parameters may be offloaded
            self.device = torch.device("cuda", torch.cuda.current_device())

    @contextmanager
    def holding_back(self, hold: bool) -> Iterator[None]:
        """Gradients accumulate on each rank, unreduced."""
        with ExitStack() as stack:
            if hold:
                inner = {id(each) for outer in self.fsdp1 for each in outer.modules() if each is not outer}
                for module in [*self.ddp, *(each for each in self.fsdp1 if id(each) not in inner)]:
                    stack.enter_context(module.no_sync())  # type: ignore[operator]
                for module in self.fsdp2:
                    module.set_requires_gradient_sync(False, recurse=False)
                    stack.callback(module.set_requires_gradient_sync, True, recurse=False)
            yield

    def total(self, values: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(values, group=self.group)
        return values

    def norms(self, optimizers: list[torch.optim.Optimizer]) -> list[float]:
        """Each optimizer's gradient norm over the whole model, the same on every rank."""
        flat = {
            id(parameter): (module.process_group,)
            for module in self.fsdp1
            for whole in module.params
            for parameter in (whole, *(whole._params or ()))
            if module.sharding_strategy != ShardingStrategy.NO_SHARD
        }
        # For each way of sharding, the groups that hold the other parts, and this rank's squares.
        squares: dict[tuple[Any, ...], torch.Tensor] = {}
        zeros = partial(torch.zeros, len(optimizers), dtype=torch.float64, device=self.device)
        for number, optimizer in enumerate(optimizers):
            holders = {id(each): flat.get(id(each)) or _holders(each) for each in _parameters(optimizer)}
            squares |= {groups: zeros() for groups in holders.values() if groups not in squares}
            for parameter, values in local_gradients(optimizer):
                norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
                squares[holders[id(parameter)]][number] += norm.to(self.device, torch.float64).square()
        for groups, parts in squares.items():
            for group in groups:
                dist.all_reduce(parts, group=group)
        agreed = self.total(sum(squares.values(), zeros())) / self.size
        return [math.inf if math.isnan(each) else each for each in agreed.sqrt().tolist()]


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _holders(parameter: torch.Tensor) -> tuple[Any, ...]:
    places = parameter.placements if isinstance(parameter, DTensor) else ()
    return tuple(parameter.device_mesh.get_group(n) for n, at in enumerate(places) if not at.is_replicate())  # type: ignore[attr-defined]


@contextmanager
def discarding(loss: torch.Tensor) -> Iterator[None]:
    """A backward pass that only keeps step with the other ranks. A mean over nothing is NaN, and so is 0 times that."""

    def zeros(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(None if each is None else torch.zeros_like(each) for each in gradients)

    with ExitStack() as stack:
        waiting, seen = [loss.grad_fn], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [parent for parent, _ in node.next_functions]
                if not node.next_functions:  # it accumulates a parameter's gradient
                    stack.enter_context(node.register_prehook(zeros))
        yield


def local_gradients(optimizer: torch.optim.Optimizer) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter, and a dense view of this rank's values of its gradient."""
    for parameter in _parameters(optimizer):
        if parameter.grad is None:
            continue
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()  # repeated indices must be summed before they are squared
            yield parameter, parameter.grad._values()
        elif isinstance(parameter.grad, DTensor) and isinstance(parameter, DTensor):
            if parameter.grad.placements != parameter.placements:  # partial sums, as under sequence parallelism
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
            yield parameter, parameter.grad.to_local()
        else:
            yield parameter, parameter.grad
