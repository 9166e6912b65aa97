"""megatron-ext doctor"""

import argparse
import shutil

from megatron_ext import installs
from megatron_ext.signals import FAILED

_PACKAGES = "numpy triton tokenizers fastokens pyarrow sentencepiece lightning matplotlib tensorboard"


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def _devices() -> str:
    import torch

    names = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    return ", ".join(f"{names.count(name)} x {name}" for name in set(names)) or "no CUDA device; use `launch --cpu`"


def _megatron() -> None:
    from megatron_ext.mcore import LOCATION
    from megatron_ext.mcore.runtime import backend, workarounds

    print(f"\nMegatron from {LOCATION}\n`auto` would choose the {backend.describe(backend.choose('auto'))}")
    workarounds.check_version()
    print("\nWork-arounds that initialize() and adapt() put in force:")
    for workaround in workarounds.in_force():
        print(f"- {workaround.name}: {workaround.fault}")


def run(args: argparse.Namespace) -> int:
    found = {**installs.versions(), **{name: installs.version_of(name) for name in _PACKAGES.split()}}
    found |= {"NVIDIA Apex": "found" if installs.has_nvidia_apex() else None, "sbatch": shutil.which("sbatch")}
    for name, version in found.items():
        print(f"{name:<20} {version or 'not installed'}")
    problems = installs.problems()
    try:
        print(f"{'devices':<20} {_devices()}")
        _megatron()
    except Exception as error:
        problems = problems or [f"{type(error).__name__}: {error}"]
    print("\n" + ("\n".join(f"Problem: {problem}" for problem in problems) or "No known problem was found."))
    return FAILED if problems else 0
