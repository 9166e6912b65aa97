"""Stand-ins for modules that Megatron imports and does not use here. Without them, its own import would fail."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

# These kernels need triton, which a torch for CPUs comes without.
_KERNEL_MODULES = (
    "megatron.core.ssm.ops.mamba2.batch_invariant_decode",
    "megatron.core.ssm.ops.common.causal_conv1d_varlen",
    "megatron.core.transformer.moe.ops.paged_stash",
)


class _Empty(ModuleType):
    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)


def prepare() -> None:
    """Put empty modules in their place."""
    if importlib.util.find_spec("triton") is None:
        for name in _KERNEL_MODULES:
            sys.modules[name] = _Empty(name)
    optimizers = importlib.util.find_spec("emerging_optimizers")
    if optimizers and optimizers.origin and not any(Path(optimizers.origin).parent.glob("legacy_soap*")):
        # Megatron 0.21 would take the whole package for absent, and Muon with it.
        sys.modules["emerging_optimizers.legacy_soap"] = _Empty("legacy_soap")
