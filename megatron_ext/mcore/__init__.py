"""The only importer of Megatron, Transformer Engine and Apex. Importing it patches nothing."""

import re
import sys
import warnings

from megatron_ext import installs
from megatron_ext.errors import ConfigError

if installs.cpu_requested() and "megatron.core" not in sys.modules:
    # Megatron takes the CUDA optimizers and norms of these two whenever they import.
    sys.modules.update(dict.fromkeys(("transformer_engine", "apex")))  # type: ignore[arg-type]

try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a page of notes on optional libraries; `backend` logs what is used
        import megatron.core
        import megatron.core.models.gpt.gpt_layer_specs
        import megatron.core.optimizer
except Exception as error:  # a bare transformer-engine raises RuntimeError
    cause = " ".join(installs.problems()) or "Run `megatron-ext doctor`."
    raise ConfigError(f"megatron.core cannot be imported ({type(error).__name__}: {error}). {cause}") from error

RELEASE = tuple(int(part) for part in re.findall(r"\d+", megatron.core.__version__)[:3])
VERSION = RELEASE[:2]
LOCATION = megatron.core.__path__[0]
OLDEST, NEWEST = (0, 16), (0, 21)
SUPPORTED = "megatron-core 0.16.1 to 0.21"
