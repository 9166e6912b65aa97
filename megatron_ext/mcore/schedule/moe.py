"""What a step needs for a mixture of experts: its token count in advance, and the balancing loss as a metric.

Megatron's routers add their auxiliary losses to the gradient by themselves, already at the right scale. Multiplying
the finished gradient, as `normalization` does for a dense model, would move that scale. So the tokens are counted
before the step, and no correction is left to make.
"""

import itertools
import warnings

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils

from megatron_ext.mcore.schedule.microbatches import ChunkIterator, tokens_in
from megatron_ext.parallel import World
from megatron_ext.step.metric_sums import MetricSums, Scalar

_BALANCING_LOSS = "load_balancing_loss"


def has_auxiliary_losses(config: TransformerConfig) -> bool:
    return bool(config.moe_aux_loss_coeff) or bool(config.moe_z_loss_coeff)


def count_tokens_ahead(world: World, iterators: list[ChunkIterator], num_microbatches: int) -> torch.Tensor:
    """The unmasked tokens of the global batch, on every rank; 0 if the microbatches do not show them.

    It reads the last chunk's microbatches, and replaces `iterators[-1]` with an iterator that serves them again.
    """
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    source = iterators[-1]
    if source is not None:
        batches = list(itertools.islice(source, num_microbatches))
        iterators[-1] = itertools.chain(batches, source)
        if world.is_last_stage and world.tensor_rank == 0:  # other ranks hold copies of the same samples
            for batch in batches:
                tokens = tokens_in(batch)
                if tokens is not None:
                    total += tokens
    dist.all_reduce(total)
    return total


def mean_over_replicas(world: World, tokens: Scalar) -> torch.Tensor:
    """The mean of a microbatch's token count over the ranks that average their gradients."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    share: torch.Tensor = torch.as_tensor(tokens).to(world.device, torch.float64) / group.size()
    dist.all_reduce(share, group=group)
    return share


def record_balancing_loss(world: World, sums: MetricSums, num_microbatches: int) -> None:
    """Move the balancing loss from Megatron's tracker to the step's sums, as a mean over layers and microbatches."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # newer versions call the tracker's two functions deprecated
        entry = moe_utils.get_moe_layer_wise_logging_tracker().get(_BALANCING_LOSS)
        if entry:
            by_layer = entry["values"]  # summed over microbatches; 0 for dense layers and those of other stages
            # Tensor- and context-parallel ranks each hold a part of a layer's loss, so only one counts the layer.
            counts_layers = world.tensor_rank == 0 and world.context_rank == 0
            terms = (by_layer != 0).sum() * num_microbatches * counts_layers
            sums.add(_BALANCING_LOSS, by_layer.sum(), terms)
        moe_utils.clear_aux_losses_tracker()
