"""Megatron's all-to-all token dispatcher, with gathers for its scatters and one wait for the device at most."""

from typing import Any

import torch
from megatron.core.tensor_parallel import all_to_all
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as all_gather
from megatron.core.tensor_parallel import reduce_scatter_to_sequence_parallel_region as reduce_scatter
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

from megatron_ext.kernels.experts import Routes, collect, routes_to, spread

Tensor = torch.Tensor


class Dispatcher(MoEAlltoAllTokenDispatcher):  # type: ignore[misc]
    """The MoE layer calls the six steps in the order in which they stand here, and the experts in their middle."""

    _own_routes: Routes
    _arrival_routes: Routes | None

    @staticmethod
    def can_replace(config: TransformerConfig) -> bool:
        """Every token must visit just `moe_router_topk` experts."""
        drops_or_pads = config.moe_expert_capacity_factor or config.moe_router_padding_for_quantization
        return not (drops_or_pads or config.moe_shared_expert_overlap)

    def dispatch_preprocess(self, hidden: Tensor, routing_map: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """Sort this rank's tokens by expert. `routing_map` and `probs` are [token, expert]."""
        self.hidden_shape = hidden.shape
        self._count(routing_map.sum(0))
        chosen = routing_map.view(torch.uint8).topk(self.config.moe_router_topk, sorted=False).indices
        self._own_routes, experts = routes_to(chosen)
        places = self._own_routes.tokens * self.num_experts + experts
        return spread(hidden.flatten(0, -2), self._own_routes), probs.flatten().index_select(0, places)

    def _count(self, own_counts: Tensor) -> None:
        """Learn how many rows will come from each rank for each of this rank's experts."""
        self._arriving = own_counts[None]
        if self.ep_size == self.tp_size == 1:
            return
        counts = all_gather(own_counts, group=self.tp_ep_group).view(self.ep_size, self.tp_size, self.ep_size, -1)
        own = self.ep_group.rank()
        self._arriving = counts[:, :, own].transpose(0, 1).flatten(0, 1)
        by_rank = counts.sum(-1).cpu()  # messages need their sizes on the host
        self._sent = by_rank[own, self.tp_rank].tolist()
        self._received = by_rank[:, self.tp_rank, own].tolist()
        self._by_tensor_rank = by_rank[:, :, own].sum(0).tolist()

    def token_dispatch(self, rows: Tensor, probs: Tensor) -> tuple[Tensor, ...]:
        if self.ep_size == 1:
            return rows, probs
        return tuple(all_to_all(self.ep_group, each, self._received, self._sent) for each in (rows, probs))

    def dispatch_postprocess(self, rows: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rows have come sorted by their sender, and the experts need them sorted by expert."""
        if self.tp_size > 1:
            rows = all_gather(rows, group=self.tp_group, output_split_sizes=self._by_tensor_rank)
            probs = all_gather(probs, group=self.tp_group, output_split_sizes=self._by_tensor_rank)
        self._arrival_routes = None
        if min(self._arriving.shape) > 1:
            messages = torch.repeat_interleave(self._arriving.flatten(), output_size=len(rows))
            self._arrival_routes, _ = routes_to(messages[:, None] % self.num_local_experts)
            rows, probs = spread(rows, self._arrival_routes), spread(probs, self._arrival_routes)
        return rows, self._arriving.sum(0), probs

    def combine_preprocess(self, rows: Tensor) -> Any:
        if self._arrival_routes:
            rows = collect(rows, self._arrival_routes)
        if self.tp_size > 1:
            return reduce_scatter(rows, group=self.tp_group, input_split_sizes=self._by_tensor_rank)
        return rows

    def token_combine(self, rows: Tensor) -> Any:
        if self.ep_size == 1:
            return rows
        return all_to_all(self.ep_group, rows, self._sent, self._received)

    def combine_postprocess(self, rows: Tensor) -> Tensor:
        return collect(rows, self._own_routes).view(self.hidden_shape)
