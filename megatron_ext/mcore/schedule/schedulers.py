"""One interface over Megatron's forward-backward schedules, with the loss averaged over the global batch's tokens."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.moe import moe_utils

from megatron_ext.errors import ConfigError, whole
from megatron_ext.mcore.model.chunks import as_list, is_wrapped, unwrap
from megatron_ext.mcore.schedule import calculator
from megatron_ext.mcore.schedule.feeds import Feed, for_chunks, label_of, tokens_in
from megatron_ext.mcore.schedule.forward import gpt_forward_step
from megatron_ext.parallel import World
from megatron_ext.step.metric_sums import MetricSums, mean

_LOSS, _GUESS = " loss", " guess"  # in the tally, where no metric's name starts with a space
_BALANCE = "load_balancing_loss"


@dataclass(frozen=True)
class StepOutput:
    """`loss`, `tokens` and `metrics` are the same on all ranks. `outputs` and `labels` are on the last stage."""

    loss: float | None
    tokens: float
    metrics: dict[str, float]
    outputs: list[Any]
    labels: list[Any]


@dataclass
class _Step:
    """The state of one call."""

    forward_step: Callable[..., Any]
    return_loss: bool
    keep: bool
    on_microbatch: Callable[[Any, Any], None] | None
    # The loss is divided by this guess at a microbatch's tokens, and the gradients are put right afterwards.
    tokens_each: Any
    uncounted: torch.Tensor | None = None  # with MoE, until the first loss: whether counting ahead found no tokens
    outputs: list[Any] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)


class Scheduler:
    """`forward_step(data_iterator, model)` follows Megatron's contract; the default runs its GPT model.

    With `seq_length`, every microbatch must have that length, and stages need not exchange shapes.
    """

    _pipelines = True

    def __init__(
        self,
        world: World,
        model: Any,
        forward_step: Callable[..., Any] | None = None,
        *,
        seq_length: int | None = None,
        data_process_func: Callable[[Any], Any] | None = None,
        pre_processing: Callable[[list[Any]], None] | None = None,
    ) -> None:
        self.world, self.chunks, self.forward_step = world, as_list(model), forward_step
        self.seq_length, self.data_process_func = seq_length, data_process_func
        if world.layout.pipeline > 1 and not self._pipelines:
            raise ConfigError(f"the layout has {world.layout.pipeline} pipeline stages. Use PipelineScheduler.")
        if len(self.chunks) != world.layout.virtual:
            raise ConfigError(
                f"the layout has {world.layout.virtual} virtual stages, and the model {len(self.chunks)} chunks."
            )
        if seq_length is not None and data_process_func is not None:
            raise ConfigError("data_process_func may change a microbatch's shape, so leave seq_length out.")
        self.config = unwrap(self.chunks[0]).config
        self._tally = MetricSums(world.device)
        self._reports = world.is_last_stage and world.tensor_rank == 0
        self._wrapped = all(map(is_wrapped, self.chunks))
        for config in (unwrap(chunk).config for chunk in self.chunks if self._wrapped):
            hold_back = [chunk.no_sync for chunk in self.chunks]
            config.no_sync_func = config.no_sync_func or (hold_back if len(hold_back) > 1 else hold_back[0])
            config.finalize_model_grads_func = config.finalize_model_grads_func or finalize_model_grads
        if pre_processing:
            pre_processing(self.chunks)

    def forward_backward_step(
        self,
        data_iterator: Iterator[Any] | Sequence[Any] | None,
        *,
        forward_only: bool = False,
        return_loss: bool = True,
        return_output_label: bool = False,
        on_microbatch: Callable[[Any, Any], None] | None = None,
        num_microbatches: int | None = None,
    ) -> StepOutput:
        """Run one global batch. Gradients start from zero and are left, reduced, in each parameter's `main_grad`."""
        world, layout = self.world, self.world.layout
        count = (
            calculator.num_microbatches(world)
            if num_microbatches is None
            else whole("num_microbatches", num_microbatches)
        )
        layout.check_size(count * layout.micro_batch_size * world.data_size, world.data_size, "in this step")
        if not forward_only and not (return_loss and self._wrapped):
            raise ConfigError(
                "a backward pass needs the loss, and a model wrapped in Megatron's DistributedDataParallel."
            )
        for chunk in () if forward_only else self.chunks:
            chunk.zero_grad_buffer()
        sources = for_chunks(data_iterator, len(self.chunks), self.data_process_func)
        microbatches = count * world.data_size * layout.context
        usual = self.seq_length or getattr(unwrap(self.chunks[0]), "max_sequence_length", 1)
        tokens_each: Any = layout.micro_batch_size * usual / layout.context
        wants_logits = not return_loss or return_output_label or on_microbatch is not None
        forward_step = self.forward_step or partial(gpt_forward_step, logits=wants_logits)
        step = _Step(forward_step, return_loss, return_output_label, on_microbatch, tokens_each)
        rescales = not forward_only and not self.config.calculate_per_token_loss
        if rescales and self.config.num_moe_experts:
            counted = self._count_ahead(sources, count) / microbatches
            step.tokens_each, step.uncounted = torch.where(counted > 0, counted, tokens_each), counted == 0
        self._tally.clear()
        self._run(step, sources, count, forward_only)
        if self.config.num_moe_experts:
            self._tally_balance(count)
        if isinstance(step.tokens_each, torch.Tensor) and world.rank == world.size - 1:  # it is on the last stage
            self._tally.add(_GUESS, step.tokens_each, 1)
        sums = self._tally.reduce()
        (total, tokens), (guess, _) = sums.pop(_LOSS, (0.0, 0.0)), sums.pop(_GUESS, (tokens_each, 1))
        if rescales and tokens:
            self._rescale(guess * microbatches / tokens)
        metrics = {name: mean(*pair) for name, pair in sums.items()}
        return StepOutput(mean(total, tokens) if return_loss else None, tokens, metrics, step.outputs, step.labels)

    def _rescale(self, factor: float) -> None:
        if abs(factor - 1) > 1e-3 and (self.config.moe_aux_loss_coeff or self.config.moe_z_loss_coeff):
            warnings.warn(
                "the MoE auxiliary losses are off their scale, as the loss counts other tokens than the batches show. "
                "Give each batch its loss_mask, or set calculate_per_token_loss.",
                stacklevel=3,
            )
        for chunk in self.chunks if abs(factor - 1) > 1e-12 else ():
            chunk.scale_gradients(torch.full((), factor, device=self.world.device))

    def _count_ahead(self, sources: list[Iterator[Any] | None], count: int) -> torch.Tensor:
        """The unmasked tokens of the step. Rescaling gradients afterwards would rescale the auxiliary losses too."""
        tokens = torch.zeros((), dtype=torch.float64, device=self.world.device)
        if (source := sources[-1]) is not None:
            batches = list(itertools.islice(source, count))
            sources[-1] = itertools.chain(batches, source)
            for batch in batches if self._reports else ():
                tokens += tokens_in(batch, 0)
        dist.all_reduce(tokens)
        return tokens

    def _guess_from_first(self, step: _Step, tokens: Any) -> None:
        """Where the batches do not show their tokens, the replicas' first microbatches stand for the rest."""
        if step.uncounted is not None:
            group = parallel_state.get_data_parallel_group(with_context_parallel=True)
            first = torch.as_tensor(tokens).to(self.world.device, torch.float64) / group.size()
            dist.all_reduce(first, group=group)
            step.tokens_each = torch.where(step.uncounted & (first > 0), first, step.tokens_each).reshape(())
            step.uncounted = None

    def _run(self, step: _Step, sources: list[Iterator[Any] | None], count: int, forward_only: bool) -> None:
        feeds = [source and Feed(source) for source in sources]
        layout = self.world.layout
        for chunk in self.chunks:
            unwrap(chunk).config.variable_seq_lengths = self.seq_length is None and layout.pipeline > 1
        with torch.set_grad_enabled(not forward_only):
            get_forward_backward_func()(
                forward_step_func=partial(self._forward, step),
                data_iterator=feeds,
                model=self.chunks,
                num_microbatches=count,
                seq_length=self.seq_length or layout.tensor * layout.context,  # unused if shapes are exchanged
                micro_batch_size=layout.micro_batch_size,
                forward_only=forward_only,
            )

    def _forward(self, step: _Step, feed: Feed | None, model: Any, *rest: Any) -> tuple[Any, Callable[[Any], Any]]:
        output, loss_func = step.forward_step(feed, model, *rest)
        if self.seq_length and not getattr(unwrap(model), "post_process", True):
            self._check_shape(output)
        return output, partial(self._loss, step, loss_func, feed and feed.latest)

    def _check_shape(self, output: torch.Tensor) -> None:
        """A message of the wrong size hangs NCCL and aborts gloo."""
        layout = self.world.layout
        length = (self.seq_length or 0) // layout.context // (layout.tensor if self.config.sequence_parallel else 1)
        if output.shape[:2] != (length, layout.micro_batch_size):
            raise ConfigError(
                f"a stage's output has the shape {tuple(output.shape)}, where seq_length implies "
                f"({length}, {layout.micro_batch_size}, ...). For packed or varying rows, leave seq_length out."
            )

    def _loss(self, step: _Step, loss_func: Callable[[Any], Any], batch: Any, output: Any) -> tuple[Any, ...]:
        label = label_of(batch)
        if step.keep:
            step.outputs.append(output.detach().clone())
            step.labels.append(label)
        if step.on_microbatch:
            step.on_microbatch(output.detach(), label)
        if not step.return_loss:
            return output.new_zeros(()), {}
        loss, *counted, metrics = loss_func(output)
        tokens = counted[0] if counted else self._weight(batch, step.tokens_each)
        total = loss if counted else loss * tokens
        self._guess_from_first(step, tokens)
        if not counted and output.requires_grad:  # a mean over no tokens is NaN, and so is 0 times its gradient
            output.register_hook(lambda gradient: torch.where(tokens > 0, gradient, 0))
        if self._reports:
            (self._tally.add if counted else self._tally.add_mean)(_LOSS, loss, tokens)
            for name, value in metrics.items():
                is_tensor = isinstance(value, torch.Tensor)
                if len(value) == 2 if isinstance(value, tuple | list) else is_tensor and value.shape == (2,):
                    self._tally.add(name, *value)  # Megatron's [sum, count]
                elif counted and is_tensor and value.numel() == 1:  # the summed loss itself, or else a mean
                    value = value.detach().to(loss.device)
                    self._tally.add_mean(name, torch.where(value == loss, value.double() / tokens, value), tokens)
                else:
                    self._tally.add_mean(name, value, tokens)
        if self.config.calculate_per_token_loss:
            return total.clone(), torch.as_tensor(tokens, device=self.world.device).int(), {}
        divisor = step.tokens_each * self.world.layout.context  # Megatron multiplies by the latter
        return (total / divisor).to(loss.dtype), {}

    def _weight(self, batch: Any, unknown: Any) -> torch.Tensor:
        """Of a mean loss. In Megatron's scripts only tensor rank 0 has an iterator, and all must weigh alike."""
        weight = torch.as_tensor(tokens_in(batch, unknown)).to(self.world.device, torch.float64, copy=True)
        self.world.broadcast_batch(weight)
        return weight

    def _tally_balance(self, count: int) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # newer versions call the two functions deprecated
            if entry := moe_utils.get_moe_layer_wise_logging_tracker().get(_BALANCE):
                counts_layers = self.world.tensor_rank == 0 and self.world.context_rank == 0
                self._tally.add(_BALANCE, entry["values"].sum(), (entry["values"] != 0).sum() * count * counts_layers)
            moe_utils.clear_aux_losses_tracker()


class NonPipelineScheduler(Scheduler):
    """Gradient accumulation. Gradients are reduced only after the last microbatch."""

    _pipelines = False


class PipelineScheduler(Scheduler):
    """1F1B, interleaved if the layout has virtual stages. With a single stage it accumulates."""
