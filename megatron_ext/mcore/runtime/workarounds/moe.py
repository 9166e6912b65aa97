"""Faults in the routers of a mixture of experts, and in their auxiliary losses."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils, router
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_layer import TransformerLayer

from megatron_ext.errors import ConfigError
from megatron_ext.mcore.runtime.workarounds.registry import T, up_to, wrap

_16_BITS = (torch.bfloat16, torch.float16)


@up_to(0, 16)
def router_without_te() -> None:
    """The MoE router uses a name that only Transformer Engine defines."""
    vars(moe_utils).setdefault("te_general_gemm", None)


@up_to(0, 17)
def router_scores_in_16_bits() -> None:
    """In 16 bits, a router rounds its scores before it ranks them, so that experts tie and the worse may be chosen."""

    @wrap(router, "topk_routing_with_score_function")
    def rank_in_fp32(
        original: Callable[..., tuple[torch.Tensor, torch.Tensor]], logits: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        weights, chosen = original(_widened(logits), *args, **kwargs)
        return weights.to(logits.dtype), chosen

    @wrap(router, "compute_routing_scores_for_aux_loss")
    def score_in_fp32(original: Callable[..., T], logits: torch.Tensor, *args: Any, **kwargs: Any) -> T:
        return original(_widened(logits), *args, **kwargs)


@up_to(0, 21)
def token_counts_in_16_bits() -> None:
    """In 16 bits, the token counts for the expert bias and global_aux_loss are rounded, and in fp16 they overflow."""

    @wrap(TopKRouter, "_maintain_float32_expert_bias")  # which runs before each forward pass
    def widen_counts(original: Callable[..., None], self: TopKRouter) -> None:
        original(self)
        for name in ("local_tokens_per_expert", "global_tokens_per_expert", "ga_steps"):
            count = getattr(self, name, None)
            if count is not None and count.dtype in _16_BITS:
                count.data = count.data.float()


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in _16_BITS:
        return tensor.float()
    return tensor


@up_to(0, 18)
def per_token_auxiliary_losses() -> None:
    """With calculate_per_token_loss, the auxiliary losses shrink with the tensor- and context-parallel sizes."""

    @wrap(schedules, "forward_step_calc_loss")  # which sets their scale anew for each microbatch
    def rescale(
        original: Callable[..., T],
        model: object,
        output_tensor: object,
        loss_func: object,
        config: TransformerConfig,
        *args: Any,
        **kwargs: Any,
    ) -> T:
        result = original(model, output_tensor, loss_func, config, *args, **kwargs)
        if getattr(config, "num_moe_experts", None) and config.calculate_per_token_loss:
            scaler = moe_utils.MoEAuxLossAutoScaler
            ranks = config.tensor_model_parallel_size * config.context_parallel_size
            scaler.set_loss_scale(scaler.main_loss_backward_scale * ranks)
        return result


@up_to(0, 18)
def per_token_sequence_loss() -> None:
    """With calculate_per_token_loss, seq_aux_loss shrinks with the micro-batch size."""

    @wrap(TopKRouter, "_apply_seq_aux_loss")
    def rescale(
        original: Callable[..., T],
        self: TopKRouter,
        weights: torch.Tensor,
        scores: torch.Tensor,
        chosen: torch.Tensor,
        seq_length: int,
        rows: int,
        **kwargs: Any,
    ) -> T:
        if self.calculate_per_token_loss and scores.requires_grad:
            scores = scores.view_as(scores)  # the other losses share the tensor, and the logged value is right
            scores.register_hook(lambda gradient: gradient * rows)
        return original(self, weights, scores, chosen, seq_length, rows, **kwargs)


@up_to(0, 21)
def padding_mask_of_later_stages() -> None:
    """Under sequence parallelism, only the first pipeline stage gives its routers their share of the padding mask."""

    @wrap(GPTModel, "_preprocess")
    def share_out(original: Callable[..., T], self: GPTModel, *args: Any, **kwargs: Any) -> T:
        if kwargs.get("padding_mask") is not None and self.config.sequence_parallel and not self.pre_process:
            kwargs["padding_mask"] = kwargs["padding_mask"].chunk(self.tp_group.size(), 1)[self.tp_group.rank()]
        return original(self, *args, **kwargs)


@up_to(0, 20)
def expert_bias_with_padding() -> None:
    """With a padding mask, the counts for the expert bias fail, or take the mask for one of experts."""

    @wrap(TopKRouter, "_apply_expert_bias")
    def without_padding(
        original: Callable[..., None], self: TopKRouter, chosen: torch.Tensor, padding_mask: torch.Tensor | None = None
    ) -> None:
        if padding_mask is not None and self.enable_expert_bias:
            chosen = chosen & ~padding_mask[:, None]
        original(self, chosen)


@up_to(0, 21)
def sequence_loss_of_packed_rows() -> None:
    """seq_aux_loss takes all packed rows of a microbatch for one sequence."""
    # The remedy in 0.19 and later, `tokens_per_sample`, does not allow for sequence parallelism.

    @wrap(TransformerLayer, "forward")
    def note_rows(original: Callable[..., T], self: TransformerLayer, *args: Any, **kwargs: Any) -> T:
        if hasattr(self.mlp, "router"):
            self.mlp.router.packed_rows = getattr(kwargs.get("packed_seq_params"), "rows", 1)
        return original(self, *args, **kwargs)

    @wrap(TopKRouter, "_apply_seq_aux_loss")
    def row_by_row(
        original: Callable[..., T],
        self: TopKRouter,
        weights: torch.Tensor,
        scores: torch.Tensor,
        chosen: torch.Tensor,
        seq_length: int,
        rows: int,
        **kwargs: Any,
    ) -> T:
        packed_rows = getattr(self, "packed_rows", 1)
        if packed_rows > 1 and self.get_aux_loss_coeff("seq_aux_loss"):
            scores = _by_row(scores, packed_rows, self.tp_group)
            chosen = _by_row(chosen, packed_rows, self.tp_group)
            seq_length //= packed_rows
            rows = packed_rows
        return original(self, weights, scores, chosen, seq_length, rows, **kwargs)


def _by_row(values: torch.Tensor, rows: int, tensor_group: dist.ProcessGroup) -> torch.Tensor:
    """From [token, expert] for this rank's stretch of the packed rows, to [position, row, expert].

    Each tensor-parallel rank has `rows` equal pieces of the whole, and each row consists of one piece for each rank.
    The loss needs only a row's sums over its positions and the ranks, so the pieces of one row are added up.
    """
    ranks = tensor_group.size()
    if len(values) % rows:
        raise ConfigError(f"seq_aux_loss needs rows whose length is a multiple of the tensor-parallel size, {ranks}.")
    pieces = torch.unflatten(values, 0, (rows, -1))
    pieces_before = tensor_group.rank() * rows
    bounds = [max(0, row * ranks - pieces_before) for row in range(rows + 1)]
    return torch.stack([pieces[start:stop].sum(0) for start, stop in itertools.pairwise(bounds)], 1)
