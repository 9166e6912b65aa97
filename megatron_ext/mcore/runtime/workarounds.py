"""Work-arounds for faults in Megatron. Each names its versions, and has a test that fails without it."""

import copy
import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.datasets import utils as dataset_utils
from megatron.core.optimizer import distrib_optimizer
from megatron.core.pipeline_parallel import p2p_communication
from megatron.core.transformer import torch_norm
from megatron.core.transformer.moe import moe_utils

from megatron_ext.errors import ConfigError
from megatron_ext.mcore import NEWEST, OLDEST, RELEASE, SUPPORTED, VERSION


@dataclass(frozen=True)
class Workaround:
    patch: Callable[[], None]
    newest: tuple[int, ...]  # the last version that has the fault

    @property
    def name(self) -> str:
        return self.patch.__name__

    @property
    def fault(self) -> str:
        return str(self.patch.__doc__).splitlines()[0]


WORKAROUNDS: list[Workaround] = []
applied: set[str] = set()


def _up_to(newest: tuple[int, ...]) -> Callable[[Callable[[], None]], None]:
    return lambda patch: WORKAROUNDS.append(Workaround(patch, newest))


def in_force() -> list[Workaround]:
    return [workaround for workaround in WORKAROUNDS if workaround.newest >= RELEASE[: len(workaround.newest)]]


def check_version() -> None:
    if not OLDEST <= VERSION <= NEWEST:
        raise ConfigError(
            f"megatron-core {'.'.join(map(str, VERSION))} is installed; megatron_ext supports {SUPPORTED}."
        )


def apply() -> None:
    check_version()
    for workaround in in_force():
        if workaround.name not in applied:
            applied.add(workaround.name)
            workaround.patch()


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` by a function that is given the original first."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original, updated=())
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    return install


def _exchange(
    *,
    tensor_send_prev: Any,
    tensor_recv_prev: Any,
    tensor_send_next: Any,
    tensor_recv_next: Any,
    group: Any,
    prev_pipeline_rank: int,
    next_pipeline_rank: int,
) -> list[Any]:
    """Messages to one peer match in the order posted, so both sides post the forward direction first."""
    messages = [
        (dist.isend, tensor_send_next, next_pipeline_rank),
        (dist.irecv, tensor_recv_prev, prev_pipeline_rank),
        (dist.isend, tensor_send_prev, prev_pipeline_rank),
        (dist.irecv, tensor_recv_next, next_pipeline_rank),
    ]
    operations = [dist.P2POp(call, tensor, peer, group) for call, tensor, peer in messages if tensor is not None]
    return dist.batch_isend_irecv(operations) if operations else []


@_up_to((0, 20, 0))
def two_stage_interleaving() -> None:
    """Interleaving on two pipeline stages swaps activations with gradients."""
    p2p_communication._batched_p2p_ops = _exchange


@_up_to((0, 21))
def interleaved_shapes() -> None:
    """Interleaving sequences of varying length can hang in the exchange of shapes, or up to 0.20.0 swap two of them."""

    @wrap(p2p_communication.P2PCommunicator, "_communicate")
    def _(original: Any, self: Any, **message: Any) -> Any:
        config = self.config
        interleaves = config.variable_seq_lengths and config.virtual_pipeline_model_parallel_size
        if not interleaves or not message.get("wait_on_reqs", True):
            return original(self, **message)
        # A neighbour that is still warming up takes no gradient's shape until it has sent its last activation.
        from_prev, _, _ = original(self, **message | {"tensor_send_prev": None, "recv_next": False})
        _, from_next, requests = original(self, **message | {"tensor_send_next": None, "recv_prev": False})
        return from_prev, from_next, requests


@_up_to((0, 18, 1))
def output_freed_in_flight() -> None:
    """With overlapped pipeline messages, a stage frees its output while it is still being sent."""

    @wrap(p2p_communication, "_p2p_ops")
    def _(original: Any, *, tensor_send_next: Any, **message: Any) -> Any:
        # Megatron frees by swapping the tensor's data, which leaves a second tensor over that memory alone.
        return original(tensor_send_next=None if tensor_send_next is None else tensor_send_next.detach(), **message)


def is_torch_adam(optimizer: Any) -> bool:
    return isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)  # unrelated classes in torch 2.6


def fill_adam_state(optimizer: Any) -> None:
    """Give torch's Adam the state that its first step would create."""
    if is_torch_adam(optimizer):
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if not optimizer.state[parameter]:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.state[parameter].update(step=torch.tensor(0.0), **moments)


@_up_to((0, 21))
def fresh_distributed_adam() -> None:
    """The distributed optimizer over torch's Adam cannot save or load before its first step."""

    @wrap(distrib_optimizer.DistributedOptimizer, "state_dict")
    def _(original: Any, self: Any) -> Any:
        fill_adam_state(self.optimizer)
        return original(self)


@_up_to((0, 21))
def shared_adam_step() -> None:
    """After a load, the distributed optimizer's parameters share one step count, which each of them then advances."""

    @wrap(distrib_optimizer.DistributedOptimizer, "load_state_dict")
    def _(original: Any, self: Any, state_dict: Any) -> None:
        original(self, state_dict)
        for state in self.optimizer.state.values():
            if isinstance(state.get("step"), torch.Tensor):
                state["step"] = state["step"].clone()


@_up_to((0, 20))
def distributed_adam_load() -> None:
    """Loading the distributed optimizer over torch's Adam expects a step for each parameter, and no_grad in fp32."""

    @wrap(distrib_optimizer.DistributedOptimizer, "_set_main_param_and_optimizer_states")
    def _(original: Any, self: Any, model_param: Any, tensors: dict[str, Any]) -> None:
        if is_torch_adam(self.optimizer):
            group, place = self.model_param_group_index_map[model_param]
            tensors = {
                **tensors,
                "step": self.optimizer.state[self.optimizer.param_groups[group]["params"][place]]["step"],
            }
        with torch.no_grad():
            original(self, model_param, tensors)


@_up_to((0, 16))
def router_without_te() -> None:
    """The MoE router uses a name that only Transformer Engine defines."""
    vars(moe_utils).setdefault("te_general_gemm", None)


@_up_to((0, 20, 0))
def checkpoint_writer_processes() -> None:
    """A plain save spawns a helper, which runs the user's script again, and hangs if a writer process is killed."""
    from megatron.core.dist_checkpointing.strategies import torch as strategies
    from torch.distributed import checkpoint

    def save(self: Any, sharded_state_dict: Any, checkpoint_dir: Any) -> None:
        by_key = strategies._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, self.keep_only_main_replica)[
            0
        ]
        planner = strategies.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        writer = checkpoint.FileSystemWriter(checkpoint_dir)  # one thread: an error on a second would be lost
        checkpoint.save(strategies.mcore_to_pyt_state_dict(by_key, False), storage_writer=writer, planner=planner)

    strategies.TorchDistSaveShardedStrategy.save = save


@_up_to((0, 21))
def helper_without_makefile() -> None:
    """Start-up runs make for the dataset helper, although the wheel has it built and has no Makefile."""

    @wrap(dataset_utils, "compile_helpers")
    def _(original: Any) -> None:
        if importlib.util.find_spec("megatron.core.datasets.helpers_cpp") is None:
            original()


@_up_to((0, 21))
def sequence_parallel_torch_norm() -> None:
    """Megatron's own local layers refuse sequence parallelism, though their norms only lack a mark on each weight."""

    @wrap(torch_norm.WrappedTorchNorm, "__new__")
    def _(original: Any, cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        plain = copy.copy(config)
        plain.sequence_parallel = False
        norm = original(cls, plain, *args, **kwargs)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm
