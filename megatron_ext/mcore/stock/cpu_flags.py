"""What a stock Megatron script needs on a CPU, beyond CPU mode itself."""

import importlib
import importlib.metadata
import os
import sys
from contextlib import suppress
from typing import Any

from megatron.core import datasets

from megatron_ext.mcore.runtime import backend, cpu

# The value that a CPU needs, and the flag that gives it.
_SETTINGS = {
    "transformer_impl": ("local", "--transformer-impl local"),
    "distributed_backend": ("gloo", "--distributed-backend gloo"),
    "no_persist_layer_norm": (True, "--no-persist-layer-norm"),
    "gradient_accumulation_fusion": (False, "--no-gradient-accumulation-fusion"),
    "masked_softmax_fusion": (False, "--no-masked-softmax-fusion"),
    "apply_rope_fusion": (False, "--no-rope-fusion"),
    "use_flash_attn": (False, "no --use-flash-attn"),
    "tp_comm_overlap": (False, "no --tp-comm-overlap"),
    "moe_grouped_gemm": (False, "no --moe-grouped-gemm"),
    "moe_permute_fusion": (False, "no --moe-permute-fusion"),
}


def prepare() -> None:
    cpu.enable()
    with suppress(importlib.metadata.PackageNotFoundError):
        # A checkout has not compiled its dataset helper; the wheel's will do, and needs no compiler.
        installed = str(importlib.metadata.distribution("megatron-core").locate_file("megatron/core/datasets"))
        if installed not in datasets.__path__:
            datasets.__path__.append(installed)
    with suppress(ImportError):  # checkouts of 0.16 compile CUDA kernels at start-up
        kernels: Any = importlib.import_module("megatron.legacy.fused_kernels")
        kernels.load = lambda args: None


def set_flags(args: Any) -> None:
    backend.choose("local", fp8=bool(getattr(args, "fp8", None)), context_parallel=args.context_parallel_size > 1)
    changed = {name: entry for name, entry in _SETTINGS.items() if getattr(args, name, entry[0]) != entry[0]}
    for name, (value, _) in changed.items():
        setattr(args, name, value)
    if changed and os.environ.get("RANK", "0") == "0":
        print(f"megatron_ext: CPU mode sets {', '.join(flag for _, flag in changed.values())}", file=sys.stderr)
