"""What is installed, and what is known to be wrong with it. Nothing is imported to find out."""

import importlib.metadata
import importlib.util
import os
import platform
from pathlib import Path

from packaging.version import Version

from megatron_ext import __version__

CPU_VARIABLE = "MEGATRON_EXT_CPU"


def cpu_requested() -> bool:
    return os.environ.get(CPU_VARIABLE) == "1"


def version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    found = {name: version_of(name) for name in ("torch", "megatron-core", "transformer-engine")}
    return {"megatron_ext": __version__, "python": platform.python_version(), **found}


def _folder(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def has_nvidia_apex() -> bool:
    return (folder := _folder("apex")) is not None and (folder / "multi_tensor_apply").exists()


def problems() -> list[str]:
    """The known broken installs, each with its cure."""
    found = []
    if version_of("transformer-engine") and not version_of("transformer-engine-torch"):
        folder = _folder("transformer_engine")
        if folder and not any(folder.parent.glob("transformer_engine*/**/transformer_engine_torch*.so")):
            found.append(
                "transformer-engine is installed without its compiled parts, and then megatron.core fails to import. "
                'Uninstall it, or run: pip install --no-build-isolation "transformer-engine[pytorch,core_cu13]"'
            )
    if _folder("apex") and not has_nvidia_apex():
        found.append(
            "the installed apex is not NVIDIA's (the PyPI name belongs to another project), but Megatron takes it for "
            "that. Run: pip uninstall apex. NVIDIA's Apex is built from its repository, and is optional."
        )
    megatron = version_of("megatron-core")
    if megatron is None and importlib.util.find_spec("megatron") is None:
        found.append("megatron-core is not installed. Its wheels are for Linux and Python 3.11 to 3.13.")
    if megatron and Version(megatron) >= Version("0.17") and importlib.util.find_spec("triton") is None:
        found.append(f"megatron-core {megatron} imports triton without declaring it. Run: pip install triton")
    return found
