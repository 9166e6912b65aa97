"""The loss of each sample of a global batch. It stays on the device until it travels with the step's other sums."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from megatron_ext.mcore.schedule.loss_result import LossResult
from megatron_ext.mcore.schedule.microbatches import Microbatch
from megatron_ext.parallel import World


@dataclass
class SampleLosses:
    """Collects the microbatches of one step, in their order, on a rank that reports the loss."""

    world: World
    _losses: list[torch.Tensor] = field(default_factory=list)  # [samples, tokens] each, or with one sample its mean
    _weights: list[torch.Tensor] = field(default_factory=list)

    def add(self, output: torch.Tensor, batch: Microbatch, result: LossResult) -> None:
        """A microbatch of several samples can be taken apart only if `output` is each token's loss, at one length."""
        mask = batch.get("loss_mask") if isinstance(batch, Mapping) else None
        size = self.world.layout.micro_batch_size
        if size == 1:
            tokens = torch.as_tensor(result.tokens).to(self.world.device, non_blocking=True).reshape(1, 1)
            self._losses.append(torch.where(tokens > 0, result.summed_loss().detach() / tokens, 0))
            self._weights.append(tokens)
        elif mask is not None and output.shape == mask.shape == (size, (self._weights or [mask])[0].shape[-1]):
            self._losses.append(output.detach())
            self._weights.append(mask)

    def table(self, num_microbatches: int) -> torch.Tensor:
        """The summed loss of each sample of the global batch, and then its tokens. Other ranks' samples have zeros."""
        world = self.world
        shape = (2, num_microbatches, world.data_size, world.layout.micro_batch_size)
        table = torch.zeros(shape, dtype=torch.float64, device=world.device)
        if len(self._losses) == num_microbatches:
            both = torch.stack([*self._losses, *self._weights]).float().unflatten(0, (2, -1))
            both[0] *= both[1]
            table[:, :, world.data_rank] = both.sum(-1)
        return table.view(-1)
