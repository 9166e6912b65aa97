"""A `BatchSchedule` behind Megatron's getters, and behind Apex's where it still has them."""

import importlib
from contextlib import suppress
from typing import Any

from megatron.core import num_microbatches_calculator as megatron

from megatron_ext import installs, parallel
from megatron_ext.batch import BatchSchedule
from megatron_ext.errors import ConfigError, whole
from megatron_ext.layout import Layout


class Calculator(megatron.NumMicroBatchesCalculator):  # type: ignore[misc]
    def __init__(
        self, batch: BatchSchedule, layout: Layout, data_parallel_size: int, decrease: bool, consumed: int
    ) -> None:
        super().__init__()
        self.batch, self.layout, self.decrease_batch_size_if_needed = batch, layout, decrease
        self.micro_batch_size, self.data_parallel_size = layout.micro_batch_size, data_parallel_size
        self.global_batch_size = batch.final_size
        self.running = layout.running_batch(batch, data_parallel_size, decrease)
        self.update(consumed, consistency_check=False)

    def update(self, consumed_samples: int, consistency_check: bool = True, verbose: bool = False) -> None:
        size, unit = self.running.size_at(consumed_samples), self.micro_batch_size * self.data_parallel_size
        if consistency_check:
            self.layout.check_size(size, self.data_parallel_size, f"after {consumed_samples} samples")
        self.current_global_batch_size = self.batch.size_at(consumed_samples)
        self.current_running_global_batch_size = size
        self.num_micro_batches = max(1, size // unit)

    def settings(self) -> dict[str, Any]:
        names = ("batch", "micro_batch_size", "data_parallel_size", "decrease_batch_size_if_needed")
        return {name: getattr(self, name) for name in names}


def register_microbatch_calculator(
    batch: BatchSchedule,
    micro_batch_size: int,
    data_parallel_size: int,
    *,
    consumed_samples: int | None = None,
    seq_length: int | None = None,
    decrease_batch_size_if_needed: bool = False,
    replace: bool = False,
) -> Calculator:
    """Make `get_num_microbatches`, `update_num_microbatches` and the rest follow `batch`.

    Every size from `consumed_samples` on is checked now. A second call needs equal settings, or `replace=True`.
    """
    if not isinstance(batch, BatchSchedule):
        raise ConfigError(f"the calculator needs a BatchSchedule, not {batch!r}.")
    world, layout = parallel.current, Layout(micro_batch_size)
    if world and world.layout.virtual > 1:
        layout = Layout(micro_batch_size, pipeline=world.layout.pipeline, virtual=world.layout.virtual)
    ranks, consumed = whole("data_parallel_size", data_parallel_size), consumed_samples or 0
    calculator = Calculator(batch.resolve(seq_length), layout, ranks, decrease_batch_size_if_needed, consumed)
    existing = None if replace else megatron._GLOBAL_NUM_MICROBATCHES_CALCULATOR
    if isinstance(existing, Calculator):
        for (name, old), new in zip(existing.settings().items(), calculator.settings().values(), strict=True):
            if old != new:
                raise ConfigError(
                    f"a calculator is registered with {name} {old}, not {new}. Pass replace=True to change it."
                )
        if consumed_samples is None:
            return existing
        calculator = existing
    elif existing is not None:
        raise ConfigError(
            f"Megatron already has a {type(existing).__name__}, with a global batch size of "
            f"{existing.get_current_global_batch_size()}. Pass replace=True; in a stock script, use adapt()."
        )
    layout.check_batch(calculator.running, ranks, consumed)
    calculator.update(consumed)
    return install(calculator)


def install(calculator: Calculator) -> Calculator:
    megatron._GLOBAL_NUM_MICROBATCHES_CALCULATOR = calculator
    if installs.has_nvidia_apex():
        with suppress(ImportError):  # Apex dropped apex.transformer after 25.09
            utils: Any = importlib.import_module("apex.transformer.pipeline_parallel.utils")
            utils._GLOBAL_NUM_MICROBATCHES_CALCULATOR = calculator
    return calculator


def num_microbatches(world: parallel.World) -> int:
    if (calculator := megatron._GLOBAL_NUM_MICROBATCHES_CALCULATOR) is None:
        raise ConfigError("no microbatch calculator is registered. Call register_microbatch_calculator first.")
    count, size = int(calculator.get()), calculator.get_current_running_global_batch_size()
    if count * world.layout.micro_batch_size * world.data_size != size:
        raise ConfigError(
            f"the calculator makes {count} microbatches of a global batch of {size}, which does not fit the layout's "
            f"micro_batch_size {world.layout.micro_batch_size} and data_parallel_size {world.data_size}."
        )
    return count
