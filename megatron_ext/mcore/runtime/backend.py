"""Which layers a model is built from: Transformer Engine's, or local ones."""

import copy
import sys
from typing import Any

from megatron.core.models.gpt import gpt_layer_specs

from megatron_ext import installs
from megatron_ext.errors import ConfigError, one_of
from megatron_ext.mcore.model import layers

BACKENDS = ("auto", "te", "local")


def has_transformer_engine() -> bool:
    """Megatron's own flags will not do: without the library, some versions build layers out of mocks."""
    return sys.modules.get("transformer_engine.pytorch") is not None


def has_apex() -> bool:
    return installs.has_nvidia_apex() and sys.modules.get("apex.optimizers") is not None


def choose(name: str, *, fp8: bool = False, context_parallel: bool = False) -> str:
    """Return "te" or "local". Whatever the choice cannot do is refused."""
    one_of("the back end", name, BACKENDS)
    install = "Install the te extra on a machine with a GPU"
    if name == "te" and not has_transformer_engine():
        raise ConfigError(f"the back end 'te' needs Transformer Engine. {install}, or use the back end 'local'.")
    chosen = "te" if name != "local" and has_transformer_engine() else "local"
    for feature, wanted in (("fp8", fp8), ("context parallelism", context_parallel)):
        if wanted and chosen == "local":
            raise ConfigError(
                f"{feature} needs Transformer Engine, and the back end is 'local'. {install}, or do without."
            )
    return chosen


def describe(chosen: str) -> str:
    optimizer = "Transformer Engine" if has_transformer_engine() else "Apex" if has_apex() else "torch"
    norms = "Transformer Engine" if chosen == "te" else "Apex" if layers.apex_norms() else "torch"
    return f"back end {chosen} (norms from {norms}, optimizer from {optimizer})"


def block_spec(config: Any, chosen: str, vp_stage: int | None) -> Any:
    """Megatron's own spec. For "local", attention and norms are swapped for ours, whose weights have the same names."""
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(
        config,
        use_transformer_engine=chosen == "te",
        normalization=config.normalization,
        qk_l2_norm=config.qk_l2_norm,
        vp_stage=vp_stage,
    )
    if chosen == "te":
        return spec
    spec.layer_norm = norm = layers.Norm
    spec.layer_specs = [copy.deepcopy(layer) for layer in spec.layer_specs]
    for layer in spec.layer_specs:
        attention = layer.submodules.self_attention.submodules
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = norm
        attention.core_attention = layers.Attention
        if config.qk_layernorm:
            attention.q_layernorm = attention.k_layernorm = norm
    return spec
