"""What differs between plain, DDP and FSDP modules: who reduces gradients, when, and who holds which part."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
        shards = {
            id(parameter): dist.get_world_size(module.process_group)
            for module in self.fsdp1
            for flat in module.params
            for parameter in (flat, *(flat._params or ()))
            if module.sharding_strategy != ShardingStrategy.NO_SHARD
        }
        squares = torch.zeros(len(optimizers), dtype=torch.float64, device=self.device)
        for number, optimizer in enumerate(optimizers):
            for parameter, values in local_gradients(optimizer):
                parts = shards.get(id(parameter), 1)
                if isinstance(grad := parameter.grad, DTensor):
                    parts = math.prod(
                        n
                        for n, at in zip(grad.device_mesh.shape, grad.placements, strict=True)
                        if not at.is_replicate()
                    )
                norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
                squares[number] += norm.to(squares).square() * (parts / self.size)
        return [math.inf if math.isnan(each) else each for each in self.total(squares).sqrt().tolist()]


def local_gradients(optimizer: torch.optim.Optimizer) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter, and a dense view of this rank's values of its gradient."""
    for parameter in (each for group in optimizer.param_groups for each in group["params"] if each.grad is not None):
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()  # repeated indices must be summed before they are squared
            yield parameter, parameter.grad._values()
        else:
            yield parameter, parameter.grad.to_local() if isinstance(parameter.grad, DTensor) else parameter.grad
