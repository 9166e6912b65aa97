"""The losses of multi-token prediction as metrics. The model adds them to the gradient by itself."""

from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from megatron_ext.step.metric_sums import MetricSums


def record_losses(sums: MetricSums, layers: int, num_microbatches: int) -> None:
    """Move them from Megatron's tracker, which has their sums over microbatches, to the step's sums."""
    tracker = MTPLossLoggingHelper.tracker
    by_layer = tracker.get("loss_values", tracker.get("values"))  # its name depends on the version
    if by_layer is not None:  # this stage has the layers
        for number in range(layers):
            sums.add(f"mtp_{number + 1}_loss", by_layer[number], num_microbatches)
    tracker.clear()
