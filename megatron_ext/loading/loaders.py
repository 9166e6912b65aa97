"""`build_loaders`: a plan's microbatches on every rank that needs them."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch

from megatron_ext.batch import BatchSchedule
from megatron_ext.data.full_pass import FullPass
from megatron_ext.data.source import Readable, Source
from megatron_ext.errors import ConfigError, one_of, whole
from megatron_ext.loading.batches import Batch, Wire, context_slice
from megatron_ext.loading.workers import GlobalBatch, Shares, buffers_of, read_ahead
from megatron_ext.parallel import World
from megatron_ext.plan import Plan


@dataclass(frozen=True)
class _Route:
    """How the batches of one dataset reach this rank."""

    world: World
    wire: Wire
    needed: bool
    shares: Shares | None  # None where this rank does not read


class MicrobatchIterator:
    """Megatron's dicts, or empty ones on a stage that needs no data. Each global batch costs one broadcast."""

    def __init__(self, route: _Route, batches: Iterable[GlobalBatch], buffers: Iterator[Any] | None = None) -> None:
        self._route, self._batches, self._buffers = route, iter(batches), buffers
        self._current: Iterator[Batch] = iter(())
        self.seconds_waited = 0.0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        while (microbatch := next(self._current, None)) is None:
            started = time.perf_counter()
            self._current = self._receive(next(self._batches))
            self.seconds_waited += time.perf_counter() - started
        return microbatch

    def _receive(self, batch: GlobalBatch) -> Iterator[Batch]:
        route, world = self._route, self._route.world
        rows, micro = batch.size // world.data_size, world.layout.micro_batch_size
        if not route.needed:
            return ({} for _ in range(rows // micro))
        if route.shares is None:
            buffer = torch.empty(route.wire.size(rows), dtype=torch.uint8, device=world.device)
        else:
            buffer = next(self._buffers or buffers_of([route.shares[[batch]]])).to(world.device, non_blocking=True)
        world.broadcast_batch(buffer)
        unpacked = route.wire.unpack(buffer, rows, micro)
        return (context_slice(each, world.context_rank, world.layout.context) for each in unpacked)

    def close(self) -> None:
        """End the workers."""
        self._batches, self._current, self._buffers = iter(()), iter(()), None


@dataclass(frozen=True)
class EvaluationSet:
    """The same samples at every `iter()`, padded so that all ranks run the same number of microbatches."""

    _route: _Route
    _batches: list[GlobalBatch]

    @property
    def num_microbatches(self) -> list[int]:
        """For each call of a scheduler."""
        world = self._route.world
        return [batch.size // (world.data_size * world.layout.micro_batch_size) for batch in self._batches]

    def __iter__(self) -> MicrobatchIterator:
        return MicrobatchIterator(self._route, self._batches)


@dataclass(frozen=True)
class Loaders:
    train: MicrobatchIterator
    valid: Mapping[str, EvaluationSet]
    test: Mapping[str, EvaluationSet]
    do_train: bool
    do_valid: bool
    do_test: bool

    def close(self) -> None:
        self.train.close()


@dataclass(frozen=True)
class _Steps:
    batch: BatchSchedule
    consumed: int
    until: int

    def __iter__(self) -> Iterator[GlobalBatch]:
        for start, size, steps in self.batch.stages_from(self.consumed, self.until):
            yield from (GlobalBatch(start + step * size, size, size) for step in range(steps or 0))


@dataclass(frozen=True)
class _Outline:
    """What a rank that does not read must know of the plan."""

    steps: _Steps
    wire: Wire
    sets: dict[tuple[str, str], tuple[Wire, int]]  # for (split, name): its wire and its number of samples


def build_loaders(
    world: World,
    plan: Plan | Callable[[], Plan],
    *,
    consumed_samples: int = 0,
    eval_iters: int = 10,
    full_validation: bool = False,
    num_workers: int = 1,
    multiprocessing_context: str | None = None,
    vocab_size: int | None = None,
    every_stage: bool = False,
) -> Loaders:
    """Data is read on tensor rank 0 of the first and last stage, and on the others if they need document boundaries.

    A function given as `plan` is called on reading ranks only. `every_stage` gives batches to all stages.
    """
    (
        whole("consumed_samples", consumed_samples, 0),
        whole("eval_iters", eval_iters, 0),
        whole("num_workers", num_workers, 0),
    )
    if multiprocessing_context is not None:
        one_of("multiprocessing_context", multiprocessing_context, ("fork", "spawn", "forkserver"))
    layout = world.layout
    built: list[Plan] = []

    def local_plan() -> Plan:
        if not built:
            built.append(plan if isinstance(plan, Plan) else plan())
        return built[0]

    def dataset(split: str, name: str) -> Readable:
        data: Source = getattr(local_plan(), split)[name]
        return FullPass(data) if full_validation else data

    def route(wire: Wire, data: Callable[[], Readable]) -> _Route:
        needed = every_stage or world.is_first_stage or world.is_last_stage or wire.masks.reset_attention_mask
        if layout.context > 1 and wire.masks.reset_attention_mask:
            raise ConfigError("reset_attention_mask cannot be combined with context parallelism.")
        if not needed or world.tensor_rank:
            return _Route(world, wire, needed, None)
        if Wire.of(readable := data()) != wire:
            raise ConfigError(f"this rank's data is {Wire.of(readable)}, and that of rank 0 is {wire}.")
        return _Route(
            world, wire, True, Shares(readable, layout.micro_batch_size, world.data_rank, world.data_size, vocab_size)
        )

    outline: Any = None
    with world.together():
        if world.rank == 0:
            whole_plan = local_plan()
            layout.check_batch(whole_plan.batch, world.data_size, consumed_samples)
            layout.check_seq_length(whole_plan.seq_length)
            if vocab_size is not None:
                whole_plan.check_vocabulary(vocab_size)
            names = [(split, name) for split in ("valid", "test") for name in getattr(whole_plan, split)]
            datasets = {key: dataset(*key) for key in names if eval_iters or full_validation}
            wanted = eval_iters * whole_plan.batch.final_size
            sets = {key: (Wire.of(data), len(data) if full_validation else wanted) for key, data in datasets.items()}
            outline = _Outline(
                _Steps(whole_plan.batch, consumed_samples, whole_plan.samples), Wire.of(whole_plan.data), sets
            )
    outline = world.broadcast_object(outline)
    splits: dict[str, dict[str, EvaluationSet]] = {"valid": {}, "test": {}}
    do_train = next(iter(outline.steps), None) is not None
    with world.together():
        for (split, name), (wire, samples) in outline.sets.items():
            batches = list(_evaluation_batches(world, samples, outline.steps.batch.final_size))
            splits[split][name] = EvaluationSet(route(wire, partial(dataset, split, name)), batches)
        train, buffers = route(outline.wire, lambda: local_plan().data), None
        if train.shares and do_train:
            pin = world.device.type == "cuda"
            buffers = read_ahead(train.shares, outline.steps, num_workers, multiprocessing_context, pin)
    flags = world.broadcast_flags(do_train, bool(splits["valid"]), bool(splits["test"]))
    return Loaders(MicrobatchIterator(train, outline.steps, buffers), splits["valid"], splits["test"], *flags)


def _evaluation_batches(world: World, samples: int, batch_size: int) -> Iterator[GlobalBatch]:
    unit = world.layout.micro_batch_size * world.data_size * world.layout.microbatch_multiple
    for start in range(0, samples, size := -(-batch_size // unit) * unit):
        real = min(size, samples - start)
        yield GlobalBatch(start, -(-real // unit) * unit, real)
