"""What a stock Megatron script needs on a CPU, beyond CPU mode itself."""

import importlib
import importlib.metadata
import os
from argparse import Namespace
from typing import NamedTuple

from megatron.core import datasets
from megatron.core.models.backends import LocalSpecProvider

from megatron_ext.errors import ConfigError
from megatron_ext.mcore.model.attention import Attention
from megatron_ext.mcore.runtime import cpu
from megatron_ext.messages import NOTE, get_logger

log = get_logger(__name__)


class _Requirement(NamedTuple):
    """One of Megatron's settings, the value that a CPU needs, and how a user would have asked for it."""

    name: str
    value: str | bool
    flag: str


_REQUIREMENTS = (
    _Requirement("transformer_impl", "local", "--transformer-impl local"),
    _Requirement("distributed_backend", "gloo", "--distributed-backend gloo"),
    _Requirement("no_persist_layer_norm", True, "--no-persist-layer-norm"),
    _Requirement("gradient_accumulation_fusion", False, "--no-gradient-accumulation-fusion"),
    _Requirement("masked_softmax_fusion", False, "--no-masked-softmax-fusion"),
    _Requirement("apply_rope_fusion", False, "--no-rope-fusion"),
    _Requirement("use_flash_attn", False, "no --use-flash-attn"),
    _Requirement("tp_comm_overlap", False, "no --tp-comm-overlap"),
    _Requirement("moe_grouped_gemm", False, "no --moe-grouped-gemm"),
    _Requirement("moe_permute_fusion", False, "no --moe-permute-fusion"),
)


def prepare() -> None:
    """Enable CPU mode, and spare a Megatron-LM checkout its compiling at start-up."""
    cpu.enable()
    _borrow_dataset_helper()
    _skip_fused_kernels()


def _borrow_dataset_helper() -> None:
    """A checkout has not compiled its dataset helper. The installed wheel's will do, and needs no compiler."""
    try:
        wheel = importlib.metadata.distribution("megatron-core")
    except importlib.metadata.PackageNotFoundError:
        return
    folder = str(wheel.locate_file("megatron/core/datasets"))
    if folder not in datasets.__path__:
        datasets.__path__.append(folder)


def _skip_fused_kernels() -> None:
    """Checkouts of 0.16 compile CUDA kernels at start-up."""
    try:
        kernels = importlib.import_module("megatron.legacy.fused_kernels")
    except ImportError:
        return
    vars(kernels)["load"] = lambda args: None


def set_flags(args: Namespace) -> None:
    """Refuse the features that a CPU cannot have, set the flags that it needs, and say which those were."""
    if getattr(args, "fp8", None):
        raise ConfigError("in a stock script, fp8 needs Transformer Engine, and so a GPU.")
    if args.context_parallel_size > 1:
        raise ConfigError("in a stock script, context parallelism needs Transformer Engine, and so a GPU.")
    if args.multi_latent_attention:  # Megatron's local attention needs keys and values of one width
        LocalSpecProvider.core_attention = lambda _: Attention
    changed = []
    for name, value, flag in _REQUIREMENTS:
        if hasattr(args, name) and getattr(args, name) != value:
            setattr(args, name, value)
            changed.append(flag)
    if changed and os.environ.get("RANK", "0") == "0":
        log.log(NOTE, "megatron_ext: CPU mode sets %s", ", ".join(changed))
