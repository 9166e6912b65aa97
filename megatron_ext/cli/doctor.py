"""megatron-ext doctor"""

import os
import shutil
import sys
from collections import Counter
from dataclasses import dataclass

from megatron_ext import installs
from megatron_ext.errors import ConfigError
from megatron_ext.options import Options, RankCount, option
from megatron_ext.signals import FAILED, FINISHED

_OTHER_PACKAGES = (
    "numpy",
    "triton",
    "tokenizers",
    "fastokens",
    "pyarrow",
    "sentencepiece",
    "lightning",
    "matplotlib",
    "tensorboard",
    "wandb",
    "emerging-optimizers",
)


@dataclass(frozen=True, kw_only=True)
class DoctorOptions(Options):
    """What to check besides the install."""

    train: bool = option(False, "also train, save and resume on this machine's devices, and time a step")
    cpu: bool = option(False, "use CPU ranks although there are GPUs", needs="train")
    nproc: RankCount | None = option(None, "the ranks (default: one for each GPU, or two CPU ranks)", needs="train")


OPTIONS = DoctorOptions


def run(options: DoctorOptions) -> int:
    """Print what is installed and what is wrong with it. The exit status tells whether anything is."""
    options.check_combinations()
    _print_versions()
    problems = installs.problems()
    try:
        _print_devices()
        _print_megatron()
        problems += [each for each in _problems_after_import() if each not in problems]
    except Exception as error:  # a broken install can raise anything as it is imported
        if not problems:  # a known problem explains it better
            problems.append(f"{type(error).__name__}: {error}")
    if options.train and not problems:
        problems += _try_training(options)
    problems += _lesser_problems()
    print()
    if not problems:
        print("No known problem was found.")
        return FINISHED
    for problem in problems:
        print(f"Problem: {problem}")
    return FAILED


def _try_training(options: DoctorOptions) -> list[str]:
    """Print each finding as it comes, and return the failures."""
    import torch

    from megatron_ext.checkup.checks import Checkup

    gpus = 0 if options.cpu or installs.cpu_requested() else torch.cuda.device_count()
    ranks = options.nproc or gpus or 2
    if 0 < gpus < ranks:
        raise ConfigError(f"--nproc is {ranks}, and this machine has {gpus} GPUs.")
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # as `launch` does
    print(f"\nTraining on {ranks} {'GPU' if gpus else 'CPU'} ranks:", flush=True)
    failures = []
    for check, passed, detail in Checkup(ranks, cpu=not gpus).findings():
        print(f"- {'ok' if passed else 'FAILED'}, {check}: {detail}", flush=True)
        if not passed:
            failures.append(f"the check that {check} has failed.")
    return failures


def _print_row(name: str, value: str | None) -> None:
    print(f"{name:<20} {value or 'not installed'}")


def _print_versions() -> None:
    for name, version in installs.versions().items():
        _print_row(name, version)
    for name in _OTHER_PACKAGES:
        _print_row(name, installs.version_of(name))
    _print_row("NVIDIA Apex", "found" if installs.has_nvidia_apex() else None)
    _print_row("sbatch", shutil.which("sbatch"))


def _print_devices() -> None:
    import torch

    devices = Counter(torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count()))
    if devices:
        _print_row("devices", ", ".join(f"{count} x {name}" for name, count in devices.items()))
    else:
        _print_row("devices", "no CUDA device; use `launch --cpu`")


def _print_megatron() -> None:
    from megatron_ext.mcore import LOCATION
    from megatron_ext.mcore.runtime import backend, workarounds

    print(f"\nMegatron from {LOCATION}")
    print(f"`auto` would choose the {backend.describe(backend.choose('auto'))}")
    workarounds.check_version()
    print("\nWork-arounds that initialize() and adapt() put in force:")
    for workaround in workarounds.in_force():
        print(f"- {workaround.name}: {workaround.fault}")


def _lesser_problems() -> list[str]:
    """Training continues despite them."""
    broken = getattr(sys.modules.get("megatron_ext.mcore"), "BROKEN_TRANSFORMER_ENGINE", None)
    return [broken] if broken else []


def _problems_after_import() -> list[str]:
    """An extension that was built for another torch is there, and fails to import."""
    from megatron_ext.mcore.runtime import backend

    if backend.lacks_optimizer_kernels():
        return [installs.APEX_WITHOUT_EXTENSIONS]
    return []
