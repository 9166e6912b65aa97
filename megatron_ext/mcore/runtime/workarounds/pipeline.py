"""Faults in the messages between pipeline stages."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import p2p_communication

from megatron_ext.mcore.runtime.workarounds.registry import T, up_to, wrap


@up_to(0, 20, 0)
def two_stage_interleaving() -> None:
    """Interleaving on two pipeline stages swaps activations with gradients."""

    def exchange(
        *,
        tensor_send_prev: torch.Tensor | None,
        tensor_recv_prev: torch.Tensor | None,
        tensor_send_next: torch.Tensor | None,
        tensor_recv_next: torch.Tensor | None,
        group: dist.ProcessGroup,
        prev_pipeline_rank: int,
        next_pipeline_rank: int,
    ) -> list[dist.Work]:
        """Messages to one peer match in the order posted, so both sides post the forward direction first."""
        messages = [
            (dist.isend, tensor_send_next, next_pipeline_rank),
            (dist.irecv, tensor_recv_prev, prev_pipeline_rank),
            (dist.isend, tensor_send_prev, prev_pipeline_rank),
            (dist.irecv, tensor_recv_next, next_pipeline_rank),
        ]
        operations = [dist.P2POp(call, tensor, peer, group) for call, tensor, peer in messages if tensor is not None]
        if not operations:
            return []
        return dist.batch_isend_irecv(operations)

    p2p_communication._batched_p2p_ops = exchange


@up_to(0, 21)
def interleaved_shapes() -> None:
    """Interleaving sequences of varying length can hang in the exchange of shapes, or up to 0.20.0 swap two of them."""

    @wrap(p2p_communication.P2PCommunicator, "_communicate")
    def one_direction_at_a_time(
        original: Callable[..., tuple[object, object, object]], self: p2p_communication.P2PCommunicator, **message: Any
    ) -> tuple[object, object, object]:
        affected = self.config.variable_seq_lengths and self.config.virtual_pipeline_model_parallel_size
        if not affected or not message.get("wait_on_reqs", True):
            return original(self, **message)
        # A neighbour that is still warming up takes no gradient's shape until it has sent its last activation.
        forward = message | {"tensor_send_prev": None, "recv_next": False}
        backward = message | {"tensor_send_next": None, "recv_prev": False}
        from_prev, _, _ = original(self, **forward)
        _, from_next, requests = original(self, **backward)
        return from_prev, from_next, requests


@up_to(0, 18, 1)
def output_freed_in_flight() -> None:
    """With overlapped pipeline messages, a stage frees its output while it is still being sent."""

    @wrap(p2p_communication, "_p2p_ops")
    def send_a_view(original: Callable[..., T], *, tensor_send_next: torch.Tensor | None, **message: Any) -> T:
        # Megatron frees by swapping the tensor's data, which leaves a second tensor over that memory alone.
        if tensor_send_next is not None:
            tensor_send_next = tensor_send_next.detach()
        return original(tensor_send_next=tensor_send_next, **message)
