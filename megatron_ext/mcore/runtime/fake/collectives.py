"""The other ranks. They hold what this one holds, answer at once, and count what they are sent."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.distributed import distributed_c10d
from torch.testing._internal.distributed.fake_pg import FakeStore

from megatron_ext.mcore.runtime.fake.patching import replace_everywhere
from megatron_ext.mcore.runtime.fake.values import can_have_values

Group = dist.ProcessGroup | None

_GROUP_NAMES = {
    "_TENSOR_MODEL_PARALLEL_GROUP": "tensor",
    "_PIPELINE_MODEL_PARALLEL_GROUP": "pipeline",
    "_CONTEXT_PARALLEL_GROUP": "context",
    "_DATA_PARALLEL_GROUP": "data",
    "_DATA_PARALLEL_GROUP_WITH_CP": "data",
    "_INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP": "data",
    "_INTER_PARTIAL_EXPERT_DATA_PARALLEL_GROUP": "optimizer instances",
    "_EMBEDDING_GROUP": "embedding",
    "_EXPERT_MODEL_PARALLEL_GROUP": "expert",
    "_EXPERT_TENSOR_PARALLEL_GROUP": "expert tensor",
    "_EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP": "expert",
    "_EXPERT_DATA_PARALLEL_GROUP": "expert data",
    "_INTRA_PARTIAL_EXPERT_DATA_PARALLEL_GROUP": "expert data",
}


class _Done:
    def wait(self, *_: object) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


class Collectives:
    """Each public method takes the place of the function of that name in `torch.distributed`.

    Attributes:
        sent: The bytes that this rank has sent in each group, by the ring algorithms.
        hidden_shape: What a pipeline stage hears when it asks for the shape of its next input.
    """

    def __init__(self) -> None:
        self.sent: Counter[str] = Counter()
        self.hidden_shape = (1, 1, 1)
        self._new_group = dist.new_group

    def join(self, rank: int, size: int) -> None:
        """Become one rank of so many."""
        distributed_c10d.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
        names = [name for name in vars(Collectives) if hasattr(distributed_c10d, name) and not name.startswith("__")]
        stand_ins = {getattr(distributed_c10d, name): getattr(self, name) for name in names}
        replace_everywhere(stand_ins.get)
        for name in names:  # CPU mode has put functions of its own in the place of some
            setattr(dist, name, getattr(distributed_c10d, name))

    def count(self, group: Group, size: float) -> None:
        named = (name for variable, name in _GROUP_NAMES.items() if getattr(parallel_state, variable, False) is group)
        if size:
            self.sent[next(named, "other") if group else "other"] += round(size)

    def _send(self, tensor: torch.Tensor, group: Group, times: float = 1) -> _Done:
        """Each other rank gets its share of the tensor, so many times."""
        if not tensor.is_meta:
            raise RuntimeError(f"a collective got a tensor of the shape {tuple(tensor.shape)} on the host.")
        size = dist.get_world_size(group)
        self.count(group, times * tensor.numel() * tensor.itemsize * (size - 1) / size)
        return _Done()

    def new_group(self, ranks: Sequence[int] | None = None, *_: object, **__: object) -> Any:
        if ranks is not None and dist.get_rank() not in ranks:  # thousands of groups, in a large job
            return dist.GroupMember.NON_GROUP_MEMBER
        return self._new_group(ranks)

    def barrier(self, *_: object, **__: object) -> _Done:
        return _Done()

    def all_reduce(self, tensor: torch.Tensor, op: object = None, group: Group = None, async_op: bool = False) -> _Done:
        return self._send(tensor, group, 2)

    def broadcast(self, tensor: torch.Tensor, src: int = 0, group: Group = None, *_: object, **__: object) -> _Done:
        return self._send(tensor, group)

    def all_gather_into_tensor(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Group = None, async_op: bool = False
    ) -> _Done:
        if can_have_values(output_tensor):
            output_tensor.detach().view(dist.get_world_size(group), -1).copy_(input_tensor.detach().reshape(1, -1))
        return self._send(output_tensor, group)

    def all_gather(
        self, tensor_list: list[torch.Tensor], tensor: torch.Tensor, group: Group = None, async_op: bool = False
    ) -> _Done:
        for part in tensor_list:
            if part.shape == tensor.shape:
                part.detach().copy_(tensor.detach())
        return self._send(tensor, group, len(tensor_list))

    def reduce_scatter_tensor(
        self, output: torch.Tensor, input: torch.Tensor, op: object = None, group: Group = None, async_op: bool = False
    ) -> _Done:
        return self._send(input, group)

    def reduce_scatter(
        self, output: torch.Tensor, input_list: object, op: object = None, group: Group = None, async_op: bool = False
    ) -> _Done:
        return self._send(output, group, dist.get_world_size(group))

    def all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_split_sizes: object = None,
        input_split_sizes: object = None,
        group: Group = None,
        async_op: bool = False,
    ) -> _Done:
        return self._send(input, group)

    def isend(self, tensor: torch.Tensor, dst: int = 0, group: Group = None, *_: object, **__: object) -> _Done:
        self.count(group, tensor.numel() * tensor.itemsize)
        return _Done()

    def irecv(self, tensor: torch.Tensor, *_: object, **__: object) -> _Done:
        if tensor.dtype == torch.int64 and tensor.shape == (3,):
            tensor.copy_(torch.tensor(self.hidden_shape), non_blocking=True)
        return _Done()

    def batch_isend_irecv(self, p2p_op_list: list[dist.P2POp]) -> list[object]:
        return [each.op(each.tensor, each.peer, each.group) for each in p2p_op_list]

    @contextmanager
    def _coalescing_manager(self, *_: object, **__: object) -> Iterator[_Done]:
        yield _Done()

    def broadcast_object_list(self, *_: object, **__: object) -> None:
        """The rehearsed rank does the work of rank 0 itself."""

    def all_gather_object(self, object_list: list[object], obj: object, *_: object, **__: object) -> None:
        object_list[:] = [obj] * len(object_list)

    # Other names of the same, in some versions of torch.
    _all_gather_base = all_gather_single = all_gather_into_tensor
    _reduce_scatter_base = reduce_scatter_single = reduce_scatter_tensor
