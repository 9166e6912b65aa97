"""Evaluating a model on a validation or test set.

It cannot disturb training: each step seeds its own random state, and a set has no cursor.
"""

from collections import defaultdict

from megatron_ext.loading.loaders import EvaluationSet
from megatron_ext.mcore.model.chunks import set_training
from megatron_ext.mcore.schedule.schedulers import Scheduler
from megatron_ext.step.metric_sums import mean
from megatron_ext.train.results import Evaluation
from megatron_ext.train.stopping import watchdog


def evaluate(scheduler: Scheduler, data: EvaluationSet) -> Evaluation:
    """A collective. The loss and the metrics are means over all the set's tokens."""
    tokens = 0.0
    loss_sum = 0.0
    metric_sums: defaultdict[str, float] = defaultdict(float)
    microbatches = iter(data)
    set_training(scheduler.chunks, False)
    for count in data.num_microbatches:
        with watchdog(scheduler.world):
            output = scheduler.forward_backward_step(microbatches, forward_only=True, num_microbatches=count)
        if output.tokens and output.loss is not None:
            tokens += output.tokens
            loss_sum += output.loss * output.tokens
            for name, value in output.metrics.items():
                metric_sums[name] += value * output.tokens
    set_training(scheduler.chunks, True)
    metrics = {name: mean(metric_sums[name], tokens) for name in sorted(metric_sums)}
    return Evaluation(mean(loss_sum, tokens), round(tokens), metrics)
