"""The modules of `megatron.training`. They are imported late, as the 0.16.1 wheel does not have them."""

import importlib
from types import ModuleType

from megatron_ext.errors import ConfigError
from megatron_ext.mcore import SUPPORTED


def import_megatron(name: str) -> ModuleType:
    """Import `megatron.training` or a module in it, or say where to get it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ConfigError(
            f"megatron.training cannot be imported ({error}). It comes with the megatron-core 0.21 wheel, and with a "
            f"Megatron-LM checkout of {SUPPORTED}."
        ) from error


def training_loop() -> ModuleType:
    """The module that defines `pretrain`."""
    return import_megatron("megatron.training.training")


def global_vars() -> ModuleType:
    """The module that holds the parsed flags and the tokenizer."""
    return import_megatron("megatron.training.global_vars")


def step_counter() -> ModuleType:
    """The module whose `update_train_iters` turns samples into steps. It moved in 0.21."""
    if hasattr(training_loop(), "update_train_iters"):
        return training_loop()
    return import_megatron("megatron.training.config.container")
