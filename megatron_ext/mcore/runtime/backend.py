"""Which layers a model is built from: Transformer Engine's, or local ones."""

import copy
import importlib
import sys
from typing import Literal, TypeAlias

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlockSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megatron_ext import installs
from megatron_ext.errors import ConfigError, one_of
from megatron_ext.mcore.model import layers
from megatron_ext.mcore.model.chunks import Chunk, unwrap

Backend: TypeAlias = Literal["te", "local"]
BACKENDS = ("auto", "te", "local")
"""What users may ask for. "auto" is "te" wherever Transformer Engine imports."""

_INSTALL = "Install the te extra on a machine with a GPU"


def has_transformer_engine() -> bool:
    """Whether Megatron has imported it. Its own flags will not do: some versions build layers out of mocks."""
    return sys.modules.get("transformer_engine.pytorch") is not None


def has_apex() -> bool:
    """Whether Megatron has imported the optimizers of NVIDIA's Apex."""
    return installs.has_nvidia_apex() and sys.modules.get("apex.optimizers") is not None


def choose(name: str, *, fp8: bool = False) -> Backend:
    """The back end that `name`, one of `BACKENDS`, stands for here. A feature that it lacks is refused."""
    one_of("the back end", name, BACKENDS)
    if name != "local" and has_transformer_engine():
        return "te"
    if name == "te":
        raise ConfigError(f"the back end 'te' needs Transformer Engine. {_INSTALL}, or use the back end 'local'.")
    if fp8:
        raise _needs_transformer_engine("fp8")
    return "local"


def _needs_transformer_engine(feature: str) -> ConfigError:
    return ConfigError(f"{feature} needs Transformer Engine, and the back end is 'local'. {_INSTALL}, or do without.")


def describe(chosen: str) -> str:
    """For the log: the back end, and the libraries that its norms and its optimizer come from."""
    return f"back end {chosen} (norms from {_norm_library(chosen)}, optimizer from {_optimizer_library()})"


def describe_model(chunks: list[Chunk]) -> str:
    """The same for a model that is built, perhaps by the user and from the layers of neither back end."""
    kinds = {type(module) for chunk in chunks for module in chunk.modules()}
    if layers.Attention in kinds:
        return describe("local")
    if any("transformer_engine" in kind.__module__ for kind in kinds):
        return describe("te")
    return f"the script's own {type(unwrap(chunks[0])).__name__} (optimizer from {_optimizer_library()})"


def lacks_optimizer_kernels() -> bool:
    """Whether Megatron has taken Apex's optimizers, and these cannot run."""
    if has_transformer_engine() or not has_apex():
        return False
    try:
        importlib.import_module("amp_C")
    except ImportError:
        return True
    return False


def check_optimizer_library() -> None:
    if lacks_optimizer_kernels():
        raise ConfigError(installs.APEX_WITHOUT_EXTENSIONS)


def _norm_library(chosen: str) -> str:
    if chosen == "te":
        return "Transformer Engine"
    if layers.apex_norms():
        return "Apex"
    return "torch"


def _optimizer_library() -> str:
    """Megatron takes the first of these that imports, whatever the back end."""
    if has_transformer_engine():
        return "Transformer Engine"
    if has_apex():
        return "Apex"
    return "torch"


def block_spec(config: TransformerConfig, chosen: Backend, vp_stage: int | None) -> TransformerBlockSubmodules:
    """Megatron's own spec. For "local", attention and norms are swapped for ours, whose weights have the same names."""
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(
        config,
        use_transformer_engine=chosen == "te",
        normalization=config.normalization,
        qk_l2_norm=config.qk_l2_norm,
        vp_stage=vp_stage,
    )
    if chosen == "local":
        spec.layer_norm = layers.Norm
        spec.layer_specs = [_with_our_layers(layer, config) for layer in spec.layer_specs]
    elif config.context_parallel_size > 1:
        spec.layer_specs = [_able_to_take_documents(layer) for layer in spec.layer_specs]
    return spec


def prediction_spec(
    config: TransformerConfig, chosen: Backend, vp_stage: int | None
) -> MultiTokenPredictionBlockSubmodules | None:
    """The layers for multi-token prediction, on the stage that has them. They are like the model's last layer."""
    if not config.mtp_num_layers:
        return None
    layer = gpt_layer_specs.get_gpt_decoder_layer_specs(
        config, chosen == "te", normalization=config.normalization, qk_l2_norm=config.qk_l2_norm
    )[-1]
    if chosen == "local":
        layer = _with_our_layers(layer, config)
    elif config.context_parallel_size > 1:
        layer = _able_to_take_documents(layer)
    spec = gpt_layer_specs.get_gpt_mtp_block_spec(config, layer, chosen == "te", vp_stage=vp_stage)
    if spec and chosen == "local":
        for each in spec.layer_specs:
            for name in ("enorm", "hnorm", "layer_norm"):
                setattr(each.submodules, name, layers.Norm)
    return spec


def _able_to_take_documents(original: ModuleSpec) -> ModuleSpec:
    layer = copy.deepcopy(original)
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = layers.with_documents(attention.core_attention)
    return layer


def _with_our_layers(original: ModuleSpec, config: TransformerConfig) -> ModuleSpec:
    layer = copy.deepcopy(original)
    layer.submodules.input_layernorm = layers.Norm
    layer.submodules.pre_mlp_layernorm = layers.Norm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = layers.Attention
    if config.qk_layernorm:
        attention.q_layernorm = layers.Norm
        setattr(attention, "kv_layernorm" if config.multi_latent_attention else "k_layernorm", layers.Norm)
    return layer


def prepare_overlapped_messages(config: TransformerConfig, tokens: int) -> None:
    """For `tp_comm_overlap`: give Transformer Engine its buffers for a microbatch of so many tokens on this rank."""
    if not config.tp_comm_overlap or not has_transformer_engine():
        return
    base = importlib.import_module("transformer_engine.pytorch.module.base")
    if base._ub_communicators is None:  # or else the script has done it
        base.initialize_ub(
            shape=[tokens, config.hidden_size],
            tp_size=config.tensor_model_parallel_size,
            use_fp8=bool(config.fp8),
            dtype=config.params_dtype,
            bootstrap_backend=config.tp_comm_bootstrap_backend,
        )
