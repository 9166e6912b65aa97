"""What is installed, and what is known to be wrong with it. Nothing is imported to find out."""

import importlib.metadata
import importlib.util
import os
import platform
from pathlib import Path

from megatron_ext.version import __version__

CPU_VARIABLE = "MEGATRON_EXT_CPU"
"""Set to 1, it asks for CPU mode."""

APEX_WITHOUT_EXTENSIONS = (
    "Apex is installed without working CUDA extensions (amp_C), and there is no Transformer Engine. Megatron then "
    "takes Apex's optimizers, which cannot run. Run: pip uninstall apex. Or build it for this torch, with "
    "APEX_CPP_EXT=1 APEX_CUDA_EXT=1, or install Transformer Engine."
)


def cpu_requested() -> bool:
    """Whether the environment asks for CPU mode, as it does under `launch --cpu`."""
    return os.environ.get(CPU_VARIABLE) == "1"


def version_of(distribution: str) -> str | None:
    """The version of a distribution, by its name for pip. None if it is not installed."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    """The versions that all ranks must share, and that each checkpoint records."""
    return {
        "megatron_ext": __version__,
        "python": platform.python_version(),
        "torch": version_of("torch"),
        "megatron-core": version_of("megatron-core"),
        "transformer-engine": version_of("transformer-engine"),
    }


def has_nvidia_apex() -> bool:
    """Whether `apex` is installed and is NVIDIA's. The name on PyPI belongs to another project."""
    folder = _folder_of("apex")
    return folder is not None and (folder / "multi_tensor_apply").exists()


def problems() -> list[str]:
    """The known broken installs, each with its cure."""
    found = []
    if _has_bare_transformer_engine():
        found.append(
            "transformer-engine is installed without its compiled parts, so only the back end 'local' works. "
            'Uninstall it, or run: pip install --no-build-isolation "transformer-engine[pytorch]"'
        )
    if _folder_of("apex") and not has_nvidia_apex():
        found.append(
            "the installed apex is not NVIDIA's (the PyPI name belongs to another project), but Megatron takes it for "
            "that. Run: pip uninstall apex. NVIDIA's Apex is built from its repository, and is optional."
        )
    if has_nvidia_apex() and not _is_importable("amp_C") and not _is_importable("transformer_engine"):
        found.append(APEX_WITHOUT_EXTENSIONS)
    megatron = version_of("megatron-core")
    if megatron is None and not _is_importable("megatron"):  # a checkout has no version
        found.append("megatron-core is not installed. Its wheels are for Linux and Python 3.11 to 3.13.")
    return found


def _has_bare_transformer_engine() -> bool:
    """Its compiled part for torch is a distribution of its own, or else a library built in place."""
    if not version_of("transformer-engine") or version_of("transformer-engine-torch"):
        return False
    folder = _folder_of("transformer_engine")
    if folder is None:
        return False
    return not any(folder.parent.glob("transformer_engine*/**/transformer_engine_torch*.so"))


def _is_importable(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _folder_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.origin:
        return None
    return Path(spec.origin).parent
