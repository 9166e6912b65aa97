"""Writing a model's and its optimizers' tensors, and reading them back. All functions are collectives."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import extract_matching_values, merge, nested_values
from megatron.core.dist_checkpointing.mapping import (
    ShardedBase,
    ShardedObject,
    ShardedStateDict,
    ShardedTensor,
    StateDict,
    apply_factory_merges,
)
from megatron.core.dist_checkpointing.state_dict_utils import load_preprocess
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy, TorchDistSaveShardedStrategy
from megatron.core.optimizer import MegatronOptimizer
from torch.distributed.checkpoint.api import CheckpointException

from megatron_ext.errors import Error, ResumeError, TrainingError
from megatron_ext.mcore.checkpoint import optimizer_state
from megatron_ext.mcore.checkpoint.table_of_contents import stored_shapes
from megatron_ext.mcore.model.chunks import Chunk, gather_weights, unwrap
from megatron_ext.mcore.optim.main_weights import Weight, distributed_weights
from megatron_ext.parallel import World
from megatron_ext.runfolder.manifest import OptimizerCounters

_MAIN_WEIGHTS = re.compile(r"optimizer\.state\.(?:fp32_param|param)\.(.*)")
_SAMPLE = 256  # the elements of each main weight that are compared with the model's
_ROUNDING = 0.05  # their relative distance is far below this in any precision
_UNDERFLOW = 1e-5  # fp16 rounds the smallest weights to 0


@dataclass(frozen=True)
class TensorSnapshot:
    """This rank's part of a checkpoint. It refers to the live tensors, so it must be written before the next step."""

    state: ShardedStateDict
    counters: dict[str, OptimizerCounters]


def snapshot(world: World, chunks: list[Chunk], optimizers: Mapping[str, MegatronOptimizer]) -> TensorSnapshot:
    """Collect what `write` will store."""
    gather_weights(chunks)
    with _without_warnings():
        state = optimizer_state.model_state(chunks)
        counters = {}
        for name, optimizer in optimizers.items():
            counters[name] = optimizer_state.counters_of(world, optimizer, chunks)
            for number, member in enumerate(optimizer_state.active_members(optimizer)):
                everything = optimizer_state.member_state(member, chunks, counters[name].stacked, loading=False)
                sharded, _ = extract_matching_values(everything, lambda each: isinstance(each, ShardedBase))
                state[f"{name}.{number}"] = sharded
    return TensorSnapshot(state, counters)


def write(tensors: TensorSnapshot, folder: Path) -> None:
    """Fill an empty folder."""
    # torch loses an error on a second writer thread, and the checkpoint would then pass for whole.
    strategy = TorchDistSaveShardedStrategy("torch_dist", 1, thread_count=1)
    with _naming_failures(TrainingError, f"writing {folder}"):
        dist_checkpointing.save(tensors.state, str(folder), strategy)


class TensorReader:
    """Reads one checkpoint into live models and optimizers, whatever the layout that wrote it."""

    def __init__(self, world: World, folder: Path) -> None:
        self._world = world
        self._folder = folder
        with world.together():
            self._shapes = stored_shapes(folder)

    def load_weights(self, chunks: list[Chunk]) -> None:
        gather_weights(chunks)  # or a gather in flight could overwrite what is loaded
        with _naming_failures(ResumeError, f"reading {self._folder}"):
            weights = self._read(optimizer_state.model_state(chunks))
            for number, chunk in enumerate(chunks):
                unwrap(chunk).load_state_dict(weights[f"model{number}"], strict=False)

    def load_optimizer(self, optimizer: MegatronOptimizer, chunks: list[Chunk], counters: OptimizerCounters) -> None:
        members = {f"member{number}": each for number, each in enumerate(optimizer_state.active_members(optimizer))}
        with _naming_failures(ResumeError, f"reading {self._folder}"):
            wanted = {
                key: optimizer_state.member_state(member, chunks, counters.stacked, loading=True)
                for key, member in members.items()
            }
            self._find_main_weights(wanted)
            loaded = self._read(wanted)
            weights = [weight for member in members.values() for weight in distributed_weights(member)]
            samples = [weight.part.detach()[:_SAMPLE].to(torch.float32, copy=True) for weight in weights]
            for key, member in members.items():
                with torch.no_grad():
                    member.load_state_dict(loaded[key])
                optimizer_state.restore_counters(self._world, member, counters)
        with self._world.together():
            self._check_main_weights(weights, samples)

    def _check_main_weights(self, weights: list[Weight], of_model: list[torch.Tensor]) -> None:
        """Find a state that was saved without the work-around `state_shifted_by_bucket_padding`."""
        misfits = []
        for weight, sample in zip(weights, of_model, strict=True):
            distance = (weight.main.detach()[:_SAMPLE] - sample).norm()
            misfits.append(distance > _ROUNDING * sample.norm() + _UNDERFLOW)
        if misfits and torch.stack(misfits).any():
            raise ResumeError(
                f"the optimizer's state in {self._folder} does not belong to the weights there. Megatron up to 0.20 "
                "could save it shifted, with the distributed optimizer and overlap_grad_reduce. The weights are "
                "intact: begin a new run from them with finetune (--finetune --load)."
            )

    def _find_main_weights(self, state: ShardedStateDict) -> None:
        """The fp32 weights have another name with the distributed optimizer, and in plain fp32 they are the model's."""
        for entry in nested_values(state):
            if isinstance(entry, ShardedBase) and (match := _MAIN_WEIGHTS.fullmatch(entry.key)):
                weight = match[1]
                names = (f"optimizer.state.param.{weight}", f"optimizer.state.fp32_param.{weight}")
                entry.key = next((name for name in names if name in self._shapes), weight)

    def _read(self, state: ShardedStateDict) -> StateDict:
        """`state` with its tensors read. Megatron's own `load` would also unpickle the checkpoint's other objects."""
        state, local, factories = load_preprocess(state)
        tensors, others = extract_matching_values(state, lambda value: isinstance(value, ShardedTensor))
        loaded, _ = extract_matching_values(others, lambda value: not isinstance(value, ShardedObject))
        with self._world.together():
            for tensor in nested_values(tensors):
                self._check_shape(tensor)
        merge(loaded, local)
        merge(loaded, TorchDistLoadShardedStrategy().load(tensors, self._folder))
        return apply_factory_merges(loaded, factories)

    def _check_shape(self, tensor: ShardedTensor) -> None:
        wanted = tuple(tensor.global_shape)
        stored = self._shapes.get(tensor.key)
        if stored != wanted:
            there = "is not in it" if stored is None else f"{stored} there"
            raise ResumeError(
                f"{self._folder} does not fit this model or optimizer: {tensor.key} has the shape {wanted} here, "
                f"and {there}."
            )


@contextmanager
def _without_warnings() -> Iterator[None]:
    """They are of deprecations inside torch and Megatron."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def _naming_failures(error: type[Error], action: str) -> Iterator[None]:
    """Turn torch's report on all ranks into one line."""
    try:
        with _without_warnings():
            yield
    except CheckpointException as failure:
        rank = min(failure.failures)
        cause = str(failure.failures[rank][0])
        if "unexpected pos" in cause:  # how torch reports a failed write
            cause = "a write fell short, as on a full disk"
        raise error(f"{action} failed on rank {rank}: {cause}.") from None
