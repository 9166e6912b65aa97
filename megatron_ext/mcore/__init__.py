"""The only importer of Megatron, Transformer Engine and Apex. Importing it patches none of them."""

import importlib
import importlib.util
import re
import sys
import warnings

from megatron_ext import installs
from megatron_ext.errors import ConfigError
from megatron_ext.mcore import absent_modules

if installs.cpu_requested() and "megatron.core" not in sys.modules:
    # Megatron takes the CUDA optimizers and norms of these two whenever they import. None makes the import fail.
    sys.modules["transformer_engine"] = None  # type: ignore[assignment]
    sys.modules["apex"] = None  # type: ignore[assignment]


def _try_transformer_engine() -> str | None:
    """If it is installed and does not import, hide it from Megatron, which would fail too, and say what is wrong."""
    if "megatron.core" in sys.modules or not importlib.util.find_spec("transformer_engine"):
        return None
    try:
        importlib.import_module("transformer_engine.pytorch")
    except Exception as error:  # an OSError for a library that does not load, a RuntimeError for one that is missing
        for name in [name for name in sys.modules if name.startswith("transformer_engine")]:
            del sys.modules[name]
        sys.modules["transformer_engine"] = None  # type: ignore[assignment]
        return (
            f"Transformer Engine is installed and does not import ({type(error).__name__}: {error}). Build it for this "
            "torch and CUDA: pip uninstall transformer-engine-torch; pip install --no-cache-dir --no-build-isolation "
            '"transformer-engine[pytorch]"'
        )
    return None


BROKEN_TRANSFORMER_ENGINE = _try_transformer_engine()
"""The cause and a cure, if it is."""

if "megatron.core" not in sys.modules:
    absent_modules.prepare()

try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a page of notes on optional libraries; `backend` logs what is used
        import megatron.core
        import megatron.core.models.gpt.gpt_layer_specs
        import megatron.core.optimizer
except Exception as error:
    advice = " ".join(installs.problems())
    if not advice:
        advice = "Run `megatron-ext doctor`."
    raise ConfigError(f"megatron.core cannot be imported ({type(error).__name__}: {error}). {advice}") from error

RELEASE = tuple(int(part) for part in re.findall(r"\d+", megatron.core.__version__)[:3])
"""The version of the Megatron in use, such as (0, 16, 1)."""
VERSION = RELEASE[:2]
"""The same without its last number."""
LOCATION: str = megatron.core.__path__[0]
"""Where it was imported from, which tells a checkout from the wheel."""

OLDEST = (0, 16)
NEWEST = (0, 21)
SUPPORTED = "megatron-core 0.16.1 to 0.21"
