"""How a run is computed: the micro-batch size and the parallel sizes."""

import math
from dataclasses import KW_ONLY, dataclass

from megatron_ext.batch import BatchSchedule
from megatron_ext.errors import ConfigError, whole


@dataclass(frozen=True)
class Layout:
    """The data-parallel size is what the ranks leave over. `virtual` counts model chunks on each pipeline stage."""

    micro_batch_size: int = 1
    _: KW_ONLY
    tensor: int = 1
    pipeline: int = 1
    virtual: int = 1
    context: int = 1
    expert: int = 1
    sequence_parallel: bool = False

    def __post_init__(self) -> None:
        for name in ("micro_batch_size", "tensor", "pipeline", "virtual", "context", "expert"):
            object.__setattr__(self, name, whole(name, getattr(self, name)))
        if self.virtual > 1 and self.pipeline == 1:
            raise ConfigError(f"{self.virtual} virtual pipeline stages need a pipeline size of 2 or more.")
        if self.sequence_parallel and self.tensor == 1:
            raise ConfigError("sequence parallelism needs a tensor-parallel size of 2 or more.")

    @property
    def microbatch_multiple(self) -> int:
        """The interleaved schedule runs microbatches in groups of the pipeline size."""
        return self.pipeline if self.virtual > 1 else 1

    def data_parallel_size(self, world_size: int) -> int:
        for name in ("context", "expert"):
            size = getattr(self, name)
            if world_size % (ranks := self.tensor * self.pipeline * size):
                sizes = f"tensor {self.tensor} x pipeline {self.pipeline}" + (f" x {name} {size}" if size > 1 else "")
                raise ConfigError(
                    f"the world size of {world_size} is not a multiple of {sizes} = {ranks}. "
                    f"Start a multiple of {ranks} ranks, or lower a parallel size."
                )
        return world_size // (self.tensor * self.pipeline * self.context)

    def running_batch(self, batch: BatchSchedule, data_parallel_size: int, decrease: bool) -> BatchSchedule:
        """The schedule as it runs, with or without Megatron's `decrease_batch_size_if_needed`."""
        unit = self.micro_batch_size * data_parallel_size * self.microbatch_multiple
        return batch.rounded_down(unit) if decrease else batch

    def check_batch(self, batch: BatchSchedule, data_parallel_size: int, consumed: int = 0) -> None:
        """Refuse now any batch size still to come that this layout cannot run."""
        step = batch.steps_in(consumed) + 1
        for stretch in batch.stages_from(consumed):
            self.check_size(stretch.size, data_parallel_size, f"at step {step}")
            step += stretch.steps or 0

    def check_size(self, size: int, data_parallel_size: int, when: str) -> None:
        unit = self.micro_batch_size * data_parallel_size
        if size % unit:
            smaller = math.gcd(self.micro_batch_size, size // data_parallel_size)
            other = "another number of ranks" if size % data_parallel_size else f"micro_batch_size {smaller}"
            raise ConfigError(
                f"the global batch size is {size} {when}, which is not a multiple of micro_batch_size "
                f"{self.micro_batch_size} x data_parallel_size {data_parallel_size} = {unit}. "
                f"Use batch sizes and ramp increments that are multiples of {unit}, or {other}."
            )
        if size // unit % self.microbatch_multiple:
            raise ConfigError(
                f"the global batch size is {size} {when}, which makes {size // unit} microbatches; interleaving needs "
                f"a multiple of the pipeline size {self.pipeline}. Use batch sizes that are multiples of "
                f"{unit * self.pipeline}, or no virtual stages."
            )

    def check_seq_length(self, seq_length: int) -> None:
        parts = (2 * self.context if self.context > 1 else 1) * (self.tensor if self.sequence_parallel else 1)
        if seq_length % parts:
            raise ConfigError(
                f"sequence and context parallelism cut a sequence into {parts} parts, "
                f"which does not divide seq_length {seq_length}."
            )

    def check_model(self, layers: int | None, heads: int | None, query_groups: int | None, experts: int | None) -> None:
        """Refuse a model that cannot be cut this way. None is unknown, or for experts, none."""
        if layers is not None:
            check_multiple(layers, "num_layers", self.pipeline * self.virtual, "pipeline x virtual stages")
        if heads is not None:
            groups = heads if query_groups is None else whole("num_query_groups", query_groups)
            check_multiple(heads, "num_attention_heads", self.tensor, "the tensor-parallel size")
            check_multiple(heads, "num_attention_heads", groups, "num_query_groups")
            check_multiple(groups, "num_query_groups", self.tensor, "the tensor-parallel size")
            check_multiple(experts or 1, "the number of experts", self.expert, "the expert-parallel size")
        if experts and self.tensor > 1 and not self.sequence_parallel:
            raise ConfigError(
                "Megatron's MoE layers need sequence parallelism when the tensor-parallel size is above 1."
            )


def check_multiple(total: int, total_name: str, part: int, part_name: str) -> None:
    if total % part:
        raise ConfigError(
            f"{total_name} is {total}, which is not a multiple of {part_name}, {part}. Change one of them."
        )
