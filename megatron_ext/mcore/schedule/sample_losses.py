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
    _losses: list[torch.Tensor] = field(default_factory=list)
    _tokens: list[torch.Tensor] = field(default_factory=list)

    def add(self, output: torch.Tensor, batch: Microbatch, result: LossResult) -> None:
        """A microbatch of several samples can be taken apart only if `output` is the loss of each token."""
        mask = batch.get("loss_mask") if isinstance(batch, Mapping) else None
        if self.world.layout.micro_batch_size == 1:
            tokens = torch.as_tensor(result.tokens, device=self.world.device).detach().reshape(1).float()
            self._tokens.append(tokens)
            self._losses.append(torch.where(tokens > 0, result.summed_loss().detach().float(), 0))
        elif mask is not None and output.shape == mask.shape and len(mask) == self.world.layout.micro_batch_size:
            self._tokens.append(mask.sum(1))
            self._losses.append(torch.linalg.vecdot(output.detach().float(), mask.float()))

    def table(self, num_microbatches: int) -> torch.Tensor:
        """The summed loss of each sample of the global batch, and then its tokens. Other ranks' samples have zeros."""
        world = self.world
        shape = (2, num_microbatches, world.data_size, world.layout.micro_batch_size)
        table = torch.zeros(shape, dtype=torch.float64, device=world.device)
        if len(self._losses) == num_microbatches:
            table[:, :, world.data_rank] = torch.stack([*self._losses, *self._tokens]).view(2, num_microbatches, -1)
        return table.view(-1)
