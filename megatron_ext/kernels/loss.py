"""Cross entropy that keeps only the logits, in their own precision. The backward pass writes its result over them."""

from typing import Any

import torch
import torch.distributed as dist

from megatron_ext.kernels.kernel import compiled


def cross_entropy(logits: torch.Tensor, labels: torch.Tensor, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """Each token's loss, in fp32. `logits` have one more axis than `labels`, which is split over `group`."""
    losses: torch.Tensor = _CrossEntropy.apply(logits.flatten(0, -2), labels.flatten(), group)
    return losses.view(labels.shape)


@compiled
def _forward(logits: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Two rows: each token's log-sum-exp, and its label's logit, or 0 if another rank has that."""
    highest = logits.amax(-1, keepdim=True).float()
    log_sum = (logits - highest).exp_().sum(-1).log() + highest[:, 0]
    inside = columns.clamp(0, logits.shape[-1] - 1)
    of_label = logits.gather(-1, inside[:, None])[:, 0].float()
    return torch.stack([log_sum, torch.where(inside == columns, of_label, 0)])


@compiled
def _backward(logits: torch.Tensor, columns: torch.Tensor, log_sum: torch.Tensor, gradient: torch.Tensor) -> None:
    is_label = torch.arange(logits.shape[-1], device=logits.device) == columns[:, None]
    probabilities = (logits - log_sum[:, None]).exp_()
    logits.copy_(probabilities.sub_(is_label.to(torch.uint8)).mul_(gradient[:, None]))


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, logits: torch.Tensor, labels: torch.Tensor, group: dist.ProcessGroup | None
    ) -> torch.Tensor:
        if group is None or group.size() == 1:
            columns = labels
            log_sum, of_label = _forward(logits, columns)
        else:
            columns = labels - group.rank() * logits.shape[-1]
            own = _forward(logits, columns)
            by_rank = own.new_empty(group.size(), *own.shape)
            dist.all_gather_into_tensor(by_rank.flatten(0, 1), own, group)
            log_sum, of_label = by_rank[:, 0].logsumexp(0), by_rank[:, 1].sum(0)
        context.save_for_backward(logits, columns, log_sum)
        return torch.sub(log_sum, of_label)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        logits, columns, log_sum = context.saved_tensors
        _backward(logits, columns, log_sum, gradient.contiguous())
        return logits.detach(), None, None
