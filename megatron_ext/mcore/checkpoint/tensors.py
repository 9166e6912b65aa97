"""Weights and optimizer moments in Megatron's distributed checkpoint format, loadable on any layout.

Only tensors are read back. Counters travel as JSON, and hyperparameters always come from the running script.
"""

import dataclasses
import enum
import io
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import extract_matching_values, merge, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedBase, ShardedObject, ShardedTensor, apply_factory_merges
from megatron.core.dist_checkpointing.state_dict_utils import load_preprocess
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy, TorchDistSaveShardedStrategy
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from megatron_ext.errors import ResumeError, TrainingError
from megatron_ext.mcore.model.chunks import checkpoint_metadata, gather_weights, sharded_weights, unwrap
from megatron_ext.mcore.optim.optimizer import members
from megatron_ext.mcore.runtime.workarounds import fill_adam_state, is_torch_adam
from megatron_ext.parallel import World

_MAIN_WEIGHTS = re.compile(r"optimizer\.state\.(fp32_param|param)\.(.*)")


def _model_state(chunks: list[Any], stacked: bool = True) -> dict[str, Any]:
    return {f"model{number}": sharded_weights(chunk, stacked) for number, chunk in enumerate(chunks)}


def _parameter_count(member: Any) -> int:
    """On this stage, which may be none. The distributed optimizer counts those of all its replicas."""
    if getattr(member, "optimizer", None) is None:
        return 0
    return sum(len(buffer.params) for buffer in getattr(member, "buffers", ())) or len(member.get_parameters())


def _active(optimizer: Any) -> list[Any]:
    return [member for member in members(optimizer) if _parameter_count(member)]


def _covers_model(world: World, optimizer: Any, chunks: list[Any]) -> bool:
    """If not, its state is stored layer by layer: a stacked tensor may have no gaps."""
    owned = sum(map(_parameter_count, members(optimizer)))
    return not world.any_rank(owned < sum(1 for chunk in chunks for _ in chunk.parameters()))


def _fill_momentum(optimizer: Any, _config: Any) -> None:
    """Megatron cannot create SGD's state. A momentum of zeros gives the same first step as none."""
    for parameter in (each for group in optimizer.param_groups if group["momentum"] for each in group["params"]):
        optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


def _optimizer_state(member: Any, chunks: list[Any], stacked: bool, loading: bool) -> dict[str, Any]:
    fill_adam_state(member.optimizer)
    member.init_state_fn = member.init_state_fn or _fill_momentum
    for holder in _step_counts(member) if loading and is_torch_adam(member.optimizer) else ():
        holder["step"] = torch.tensor(1.0)  # Megatron drops a count of 0, and torch then misses it
    if not loading and not member.optimizer.state:
        member.init_state_fn(member.optimizer, member.config)
    state: dict[str, Any] = member.sharded_state_dict(
        _model_state(chunks, stacked), is_loading=loading, metadata=checkpoint_metadata()
    )
    return state


def _step_counts(member: Any) -> list[Any]:
    """Where the optimizer counts its updates: torch's in each parameter's state, the fused ones in each group."""
    inner = member.optimizer
    return list(inner.state.values() if is_torch_adam(inner) else inner.param_groups)


def _counters(world: World, optimizer: Any) -> dict[str, Any]:
    steps = [float(holder.get("step", 0)) for member in _active(optimizer) for holder in _step_counts(member)]
    scaler = getattr(members(optimizer)[0], "grad_scaler", None)
    scale = (
        {key: v.item() if isinstance(v, torch.Tensor) else v for key, v in scaler.state_dict().items()}
        if scaler
        else None
    )
    return {"updates": int(world.maximum([max(steps, default=0.0)])[0]), "loss_scale": scale}


@contextmanager
def _naming(error: type[Exception], what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of deprecations inside torch and Megatron
            yield
    except CheckpointException as failure:
        rank, (cause, _) = min(failure.failures.items())
        # torch reports a failed write as a position that it did not expect.
        reason = "a write fell short, as on a full disk" if "unexpected pos" in str(cause) else cause
        raise error(f"{what} failed on rank {rank}: {reason}.") from None


def save(world: World, folder: Path, chunks: list[Any], optimizers: Mapping[str, Any]) -> dict[str, Any]:
    """Write the tensors, and return each optimizer's counters."""
    gather_weights(chunks)
    with _naming(TrainingError, f"writing {folder}"):
        state, about = _model_state(chunks), {}
        for name, optimizer in optimizers.items():
            stacked = _covers_model(world, optimizer, chunks)
            for number, member in enumerate(_active(optimizer)):
                full = _optimizer_state(member, chunks, stacked, loading=False)
                state[f"{name}.{number}"], _ = extract_matching_values(full, lambda each: isinstance(each, ShardedBase))
            about[name] = {**_counters(world, optimizer), "stacked": stacked}
        # torch loses an error on a second writer thread, and the checkpoint would then pass for whole.
        dist_checkpointing.save(state, str(folder), TorchDistSaveShardedStrategy("torch_dist", 1, thread_count=1))
    return about


def load(
    world: World, folder: Path, chunks: list[Any], optimizers: Mapping[str, Any], counters: Mapping[str, Any]
) -> None:
    with world.together():
        stored = _stored_tensors(folder / ".metadata")
    with _naming(ResumeError, f"reading {folder}"):
        weights = _read(world, _model_state(chunks), folder, stored)
        for number, chunk in enumerate(chunks):
            unwrap(chunk).load_state_dict(weights[f"model{number}"], strict=False)
        for name, optimizer in optimizers.items():
            active, stacked = _active(optimizer), counters[name].get("stacked", True)
            wanted = {
                f"member{n}": _optimizer_state(each, chunks, stacked, loading=True) for n, each in enumerate(active)
            }
            _find_main_weights(wanted, stored)
            loaded = _read(world, wanted, folder, stored)
            for number, member in enumerate(active):
                with torch.no_grad():
                    member.load_state_dict(loaded[f"member{number}"])
                _restore_counters(world, member, counters[name])


def _find_main_weights(state: dict[str, Any], stored: Mapping[str, Any]) -> None:
    """The fp32 weights have another name with the distributed optimizer, and in plain fp32 they are the model's."""
    for entry in nested_values(state):
        if isinstance(entry, ShardedBase) and (match := _MAIN_WEIGHTS.fullmatch(entry.key)):
            names = (f"optimizer.state.param.{match[2]}", f"optimizer.state.fp32_param.{match[2]}")
            entry.key = next((name for name in names if name in stored), match[2])


def _restore_counters(world: World, member: Any, counters: Mapping[str, Any]) -> None:
    for holder in _step_counts(member):
        as_tensor = is_torch_adam(member.optimizer)
        holder["step"] = torch.tensor(float(counters["updates"])) if as_tensor else counters["updates"]
    scaler, scale = getattr(member, "grad_scaler", None), counters["loss_scale"]
    if scaler and scale:
        scaler.load_state_dict({**scale, "scale": torch.tensor([scale["scale"]], device=world.device)})


def _read(world: World, state: dict[str, Any], folder: Path, stored: Mapping[str, Any]) -> dict[str, Any]:
    """`state` with its tensors read. Megatron's own `load` would also unpickle the checkpoint's other objects."""
    state, local, factories = load_preprocess(state)
    tensors, rest = extract_matching_values(state, lambda value: isinstance(value, ShardedTensor))
    rest = extract_matching_values(rest, lambda value: not isinstance(value, ShardedObject))[0]
    with world.together():
        for tensor in nested_values(tensors):
            if (shape := stored.get(tensor.key)) != tuple(tensor.global_shape):
                raise ResumeError(
                    f"{folder} does not fit this model or optimizer: {tensor.key} has the shape "
                    f"{tuple(tensor.global_shape)} here, and {'is not in it' if shape is None else f'{shape} there'}."
                )
    merge(rest, local)
    merge(rest, TorchDistLoadShardedStrategy().load(tensors, folder))
    loaded: dict[str, Any] = apply_factory_merges(rest, factories)
    return loaded


class _MetadataOnly(pickle.Unpickler):
    """torch keeps a checkpoint's table of contents as a pickle. This builds its plain records and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if "." not in name:
            if (module, name) in (("torch", "Size"), ("torch.serialization", "_get_layout")):
                return super().find_class(module, name)
            if module in ("pathlib", "pathlib._local") and name == "PosixPath":
                return super().find_class("pathlib", name)
            if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
                return vars(torch)[name]
            if module in (f"torch.distributed.checkpoint.{part}" for part in ("metadata", "filesystem", "planner")):
                found = super().find_class(module, name)
                if isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, enum.Enum)):
                    return found
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint does")


def _stored_tensors(path: Path) -> dict[str, tuple[int, ...]]:
    """Each tensor's shape. A file that passes here is safe for torch to read again."""
    try:
        entries = _MetadataOnly(io.BytesIO(path.read_bytes())).load().state_dict_metadata
        return {key: tuple(entry.size) for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
    except Exception as error:
        raise ResumeError(f"{path} is damaged or not a checkpoint's table of contents: {error}") from None
