"""Lets Megatron import beside a torch for CPUs, which comes without triton."""

import importlib.util
import sys
from types import ModuleType

# Megatron imports these kernels whether or not it will use them, and without declaring triton.
_KERNEL_MODULES = ("megatron.core.ssm.ops.mamba2.batch_invariant_decode", "megatron.core.ssm.ops.common.causal_conv1d_varlen", "megatron.core.transformer.moe.ops.paged_stash",)


class _AbsentKernels(ModuleType):
    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)


def prepare() -> None:
    """Put empty modules in their place, if there is no triton."""
    if importlib.util.find_spec("triton") is None:
        for name in _KERNEL_MODULES:
            sys.modules[name] = _AbsentKernels(name)
