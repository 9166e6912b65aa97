"""Patches for faults in Megatron. Each names its last faulty version, and has a test that fails without it.

To add one, write a function that patches, mark it with `up_to`, and give it a job in tests/mcore/test_workarounds.py.
The first line of its docstring names the fault, and `megatron-ext doctor` prints it.
"""

from megatron_ext.mcore.runtime.workarounds import files, layers, moe, optimizers, pipeline
from megatron_ext.mcore.runtime.workarounds.registry import WORKAROUNDS, applied, apply, check_version, in_force, wrap

__all__ = [
    "WORKAROUNDS",
    "applied",
    "apply",
    "check_version",
    "files",
    "in_force",
    "layers",
    "moe",
    "optimizers",
    "pipeline",
    "wrap",
]
