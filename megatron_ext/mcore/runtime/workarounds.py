"""Patches for faults in Megatron. Each names its last faulty version, and has a test that fails without it.

To add one, write a function that patches, mark it with `_up_to`, and give it a job in tests/mcore/test_workarounds.py.
The first line of its docstring names the fault, and `megatron-ext doctor` prints it.
"""

import copy
import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from megatron.core.datasets import utils as dataset_utils
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.pipeline_parallel import p2p_communication
from megatron.core.transformer import TransformerConfig, torch_norm
from megatron.core.transformer.moe import moe_utils

from megatron_ext.errors import ConfigError
from megatron_ext.mcore import NEWEST, OLDEST, RELEASE, SUPPORTED, VERSION

T = TypeVar("T")
Patch: TypeAlias = Callable[[], None]


@dataclass(frozen=True)
class Workaround:
    """A patch, and the versions that need it.

    Attributes:
        patch: Changes Megatron for the rest of the process.
        newest: The last version that has the fault. (0, 20) covers every 0.20.x, and (0, 20, 0) only the first.
    """

    patch: Patch
    newest: tuple[int, ...]

    @property
    def name(self) -> str:
        """The name of its function."""
        return self.patch.__name__

    @property
    def fault(self) -> str:
        """What goes wrong without it."""
        return str(self.patch.__doc__).splitlines()[0]


WORKAROUNDS: list[Workaround] = []
applied: set[str] = set()
"""The names of those that `apply` passes over. A test adds a name beforehand to go without that one."""


def _up_to(*newest: int) -> Callable[[Patch], Patch]:
    def register(patch: Patch) -> Patch:
        WORKAROUNDS.append(Workaround(patch, newest))
        return patch

    return register


def in_force() -> list[Workaround]:
    """The work-arounds that the Megatron in use needs."""
    return [workaround for workaround in WORKAROUNDS if workaround.newest >= RELEASE[: len(workaround.newest)]]


def check_version() -> None:
    """Refuse a Megatron whose faults we do not know."""
    if not OLDEST <= VERSION <= NEWEST:
        raise ConfigError(f"megatron-core {VERSION[0]}.{VERSION[1]} is installed; megatron_ext supports {SUPPORTED}.")


def apply() -> None:
    """Patch Megatron. A second call does nothing."""
    check_version()
    for workaround in in_force():
        if workaround.name not in applied:
            applied.add(workaround.name)
            workaround.patch()


def wrap(owner: object, name: str) -> Callable[[Callable[..., object]], None]:
    """A decorator that replaces `owner.name` by the function below it, which is given the original first."""

    def install(replacement: Callable[..., object]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original, updated=())  # the original may be a class, whose attributes must not be copied
        def wrapped(*args: Any, **kwargs: Any) -> object:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    return install


# Pipeline messages


@_up_to(0, 20, 0)
def two_stage_interleaving() -> None:
    """Interleaving on two pipeline stages swaps activations with gradients."""

    def exchange(
        *,
        tensor_send_prev: torch.Tensor | None,
        tensor_recv_prev: torch.Tensor | None,
        tensor_send_next: torch.Tensor | None,
        tensor_recv_next: torch.Tensor | None,
        group: dist.ProcessGroup,
        prev_pipeline_rank: int,
        next_pipeline_rank: int,
    ) -> list[dist.Work]:
        """Messages to one peer match in the order posted, so both sides post the forward direction first."""
        messages = [
            (dist.isend, tensor_send_next, next_pipeline_rank),
            (dist.irecv, tensor_recv_prev, prev_pipeline_rank),
            (dist.isend, tensor_send_prev, prev_pipeline_rank),
            (dist.irecv, tensor_recv_next, next_pipeline_rank),
        ]
        operations = [dist.P2POp(call, tensor, peer, group) for call, tensor, peer in messages if tensor is not None]
        if not operations:
            return []
        return dist.batch_isend_irecv(operations)

    p2p_communication._batched_p2p_ops = exchange


@_up_to(0, 21)
def interleaved_shapes() -> None:
    """Interleaving sequences of varying length can hang in the exchange of shapes, or up to 0.20.0 swap two of them."""

    @wrap(p2p_communication.P2PCommunicator, "_communicate")
    def one_direction_at_a_time(
        original: Callable[..., tuple[object, object, object]], self: p2p_communication.P2PCommunicator, **message: Any
    ) -> tuple[object, object, object]:
        affected = self.config.variable_seq_lengths and self.config.virtual_pipeline_model_parallel_size
        if not affected or not message.get("wait_on_reqs", True):
            return original(self, **message)
        # A neighbour that is still warming up takes no gradient's shape until it has sent its last activation.
        forward = message | {"tensor_send_prev": None, "recv_next": False}
        backward = message | {"tensor_send_next": None, "recv_prev": False}
        from_prev, _, _ = original(self, **forward)
        _, from_next, requests = original(self, **backward)
        return from_prev, from_next, requests


@_up_to(0, 18, 1)
def output_freed_in_flight() -> None:
    """With overlapped pipeline messages, a stage frees its output while it is still being sent."""

    @wrap(p2p_communication, "_p2p_ops")
    def send_a_view(original: Callable[..., T], *, tensor_send_next: torch.Tensor | None, **message: Any) -> T:
        # Megatron frees by swapping the tensor's data, which leaves a second tensor over that memory alone.
        if tensor_send_next is not None:
            tensor_send_next = tensor_send_next.detach()
        return original(tensor_send_next=tensor_send_next, **message)


# The distributed optimizer over torch's Adam, which Megatron uses where it has neither Transformer Engine nor Apex


def is_torch_adam(optimizer: object) -> bool:
    """Whether this is torch's own Adam or AdamW, and not a fused one."""
    return isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)  # unrelated classes in torch 2.6


def fill_adam_state(optimizer: torch.optim.Optimizer) -> None:
    """Give torch's Adam the state that its first step would create. Other optimizers are left alone."""
    if not is_torch_adam(optimizer):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state[parameter]
            if not state:
                state["step"] = torch.tensor(0.0)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)


@_up_to(0, 21)
def fresh_distributed_adam() -> None:
    """The distributed optimizer over torch's Adam cannot save or load before its first step."""

    @wrap(DistributedOptimizer, "state_dict")
    def fill_first(original: Callable[..., T], self: DistributedOptimizer) -> T:
        fill_adam_state(self.optimizer)
        return original(self)


@_up_to(0, 21)
def shared_adam_step() -> None:
    """After a load, the distributed optimizer's parameters share one step count, which each of them then advances."""

    @wrap(DistributedOptimizer, "load_state_dict")
    def unshare_steps(original: Callable[..., None], self: DistributedOptimizer, state_dict: dict[str, object]) -> None:
        original(self, state_dict)
        for state in self.optimizer.state.values():
            if isinstance(state.get("step"), torch.Tensor):
                state["step"] = state["step"].clone()


@_up_to(0, 20)
def distributed_adam_load() -> None:
    """Loading the distributed optimizer over torch's Adam expects a step for each parameter, and no_grad in fp32."""

    @wrap(DistributedOptimizer, "_set_main_param_and_optimizer_states")
    def with_step_and_no_grad(
        original: Callable[..., None],
        self: DistributedOptimizer,
        model_param: torch.nn.Parameter,
        tensors: dict[str, torch.Tensor],
    ) -> None:
        if is_torch_adam(self.optimizer):
            group, index = self.model_param_group_index_map[model_param]
            main_param = self.optimizer.param_groups[group]["params"][index]
            tensors = {**tensors, "step": self.optimizer.state[main_param]["step"]}
        with torch.no_grad():
            original(self, model_param, tensors)


# Layers


@_up_to(0, 16)
def router_without_te() -> None:
    """The MoE router uses a name that only Transformer Engine defines."""
    vars(moe_utils).setdefault("te_general_gemm", None)


@_up_to(0, 21)
def sequence_parallel_torch_norm() -> None:
    """Megatron's own local layers refuse sequence parallelism, though their norms only lack a mark on each weight."""

    @wrap(torch_norm.WrappedTorchNorm, "__new__")
    def build_and_mark(
        original: Callable[..., torch.nn.Module], cls: type, config: TransformerConfig, *args: Any, **kwargs: Any
    ) -> torch.nn.Module:
        plain = copy.copy(config)
        plain.sequence_parallel = False
        norm = original(cls, plain, *args, **kwargs)
        for parameter in norm.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel
        return norm


# Files


@_up_to(0, 20, 0)
def checkpoint_writer_processes() -> None:
    """A plain save spawns a helper, which runs the user's script again, and hangs if a writer process is killed."""
    from megatron.core.dist_checkpointing.strategies import torch as strategies
    from torch.distributed import checkpoint

    def save_in_this_process(
        self: strategies.TorchDistSaveShardedStrategy, sharded_state_dict: ShardedStateDict, checkpoint_dir: Path
    ) -> None:
        main_only = self.keep_only_main_replica
        by_key, *_ = strategies._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, main_only)
        planner = strategies.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        writer = checkpoint.FileSystemWriter(checkpoint_dir)  # one thread: an error on a second would be lost
        checkpoint.save(strategies.mcore_to_pyt_state_dict(by_key, False), storage_writer=writer, planner=planner)

    strategies.TorchDistSaveShardedStrategy.save = save_in_this_process


@_up_to(0, 21)
def helper_without_makefile() -> None:
    """Start-up runs make for the dataset helper, although the wheel has it built and has no Makefile."""

    @wrap(dataset_utils, "compile_helpers")
    def compile_if_missing(original: Callable[[], None]) -> None:
        if importlib.util.find_spec("megatron.core.datasets.helpers_cpp") is None:
            original()
