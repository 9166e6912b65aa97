"""A table for each family of Hugging Face models. Import and export both follow it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from megatron_ext.runfolder.architecture import Setting

REQUIRED = "required"


class Key(NamedTuple):
    """A key of config.json.

    Attributes:
        setting: The field of `Architecture` that it sets, or "window" for the keys that a query sees.
        default: What transformers takes if the key is missing.
        meanings: The setting for each value that we can honour, if it is not the value itself.
    """

    setting: str
    default: Setting = REQUIRED
    meanings: Mapping[str | bool, Setting] | None = None


Rows: TypeAlias = Literal["all", "query", "key", "value", "query, key, value", "gate", "up"]


class Module(NamedTuple):
    """Where Megatron keeps one of the model's modules.

    Attributes:
        prefix: The name in a checkpoint, up to "weight" or "bias".
        kind: Decides its shape, and whether it has a bias.
        rows: The module's share of Megatron's matrix, which may fuse several.
    """

    prefix: str
    kind: Literal["vocabulary", "positions", "norm", "head norm", "qkv", "projection", "mlp in", "mlp out", "router"]
    rows: Rows = "all"


@dataclass(frozen=True)
class Family:
    """One `model_type`.

    Attributes:
        class_name: Its class in transformers.
        fixed: The fields of `Architecture` that all its models share, where they are not as in `PLAIN`.
        keys: The keys of config.json that give the other fields.
        only: Keys that change the function in ways that we cannot honour, each with the value that leaves it alone.
        training: Keys that matter only in training, each with its keyword of `build_gpt` and its default.
        modules: By their names in the safetensors files.
        root: The start of most of those names, which the files of a model without its head leave out.
        transposed: Whether a layer's matrices are stored as [input, output].
        has_spare_bias: Its bias of queries, keys and values comes with one of the projection. A model of ours that has
            only the first gets zeros for the second.
        layer_types_overrule_window: Whether transformers ignores `sliding_window` beside `layer_types`.
    """

    class_name: str
    fixed: Mapping[str, Setting]
    keys: Mapping[str, Key]
    only: Mapping[str, Setting]
    training: Mapping[str, tuple[str, float]]
    modules: Mapping[str, Module]
    root: str = "model."
    transposed: bool = False
    has_spare_bias: bool = False
    layer_types_overrule_window: bool = False


_QKV = "decoder.layers.self_attention.linear_qkv."
_MLP_IN = "decoder.layers.mlp.linear_fc1."
_EXPERTS_IN = "decoder.layers.mlp.experts.experts.linear_fc1."

_EMBEDDING = Module("embedding.word_embeddings.", "vocabulary")
_HEAD = Module("output_layer.", "vocabulary")
_FINAL_NORM = Module("decoder.final_layernorm.", "norm")
_ATTENTION_NORM = Module(_QKV + "layer_norm_", "norm")
_PROJECTION = Module("decoder.layers.self_attention.linear_proj.", "projection")
_MLP_NORM = Module(_MLP_IN + "layer_norm_", "norm")
_MLP_OUT = Module("decoder.layers.mlp.linear_fc2.", "mlp out")

_LLAMA_WITHOUT_MLP = {
    "model.embed_tokens": _EMBEDDING,
    "model.layers.{layer}.input_layernorm": _ATTENTION_NORM,
    "model.layers.{layer}.self_attn.q_proj": Module(_QKV, "qkv", "query"),
    "model.layers.{layer}.self_attn.k_proj": Module(_QKV, "qkv", "key"),
    "model.layers.{layer}.self_attn.v_proj": Module(_QKV, "qkv", "value"),
    "model.layers.{layer}.self_attn.o_proj": _PROJECTION,
    "model.layers.{layer}.post_attention_layernorm": _MLP_NORM,
    "model.norm": _FINAL_NORM,
    "lm_head": _HEAD,
}
_GATED_MLP = {
    "model.layers.{layer}.mlp.gate_proj": Module(_MLP_IN, "mlp in", "gate"),
    "model.layers.{layer}.mlp.up_proj": Module(_MLP_IN, "mlp in", "up"),
    "model.layers.{layer}.mlp.down_proj": _MLP_OUT,
}
_HEAD_NORMS = {
    "model.layers.{layer}.self_attn.q_norm": Module("decoder.layers.self_attention.q_layernorm.", "head norm"),
    "model.layers.{layer}.self_attn.k_norm": Module("decoder.layers.self_attention.k_layernorm.", "head norm"),
}


def _experts(block: str, gate: str, up: str, down: str) -> dict[str, Module]:
    block = "model.layers.{layer}." + block
    return {
        f"{block}.gate": Module("decoder.layers.mlp.router.", "router"),
        f"{block}.experts.{{expert}}.{gate}": Module(_EXPERTS_IN, "mlp in", "gate"),
        f"{block}.experts.{{expert}}.{up}": Module(_EXPERTS_IN, "mlp in", "up"),
        f"{block}.experts.{{expert}}.{down}": Module("decoder.layers.mlp.experts.experts.linear_fc2.", "mlp out"),
    }


_LLAMA_LIKE = Family(
    class_name="",
    fixed={"normalization": "RMSNorm", "gated_linear_unit": True, "position_embedding_type": "rope"},
    keys={
        "vocab_size": Key("unpadded_vocab_size"),
        "hidden_size": Key("hidden_size"),
        "intermediate_size": Key("ffn_hidden_size"),
        "num_hidden_layers": Key("num_layers"),
        "num_attention_heads": Key("num_attention_heads"),
        "num_key_value_heads": Key("num_query_groups"),
        "head_dim": Key("kv_channels", None),
        "hidden_act": Key("activation_func", "silu", {"silu": "silu", "swish": "silu"}),
        "max_position_embeddings": Key("max_position_embeddings"),
        "rms_norm_eps": Key("layernorm_epsilon", 1e-6),
        "rope_theta": Key("rotary_base", 10000),
        "tie_word_embeddings": Key("share_embeddings_and_output_weights", False),
    },
    only={"partial_rotary_factor": 1.0},
    training={"attention_dropout": ("attention_dropout", 0.0)},
    modules=_LLAMA_WITHOUT_MLP | _GATED_MLP,
)

_LLAMA = replace(
    _LLAMA_LIKE,
    class_name="LlamaForCausalLM",
    keys={
        **_LLAMA_LIKE.keys,
        "num_key_value_heads": Key("num_query_groups", None),
        "attention_bias": Key("add_bias_linear", False),
        "mlp_bias": Key("add_bias_linear", False),
    },
    only={**_LLAMA_LIKE.only, "rope_interleaved": False},
    has_spare_bias=True,
)

_MISTRAL = replace(
    _LLAMA_LIKE,
    class_name="MistralForCausalLM",
    keys={**_LLAMA_LIKE.keys, "sliding_window": Key("window", 4096)},
    layer_types_overrule_window=True,
)

_QWEN2 = replace(
    _LLAMA_LIKE,
    class_name="Qwen2ForCausalLM",
    fixed={**_LLAMA_LIKE.fixed, "add_qkv_bias": True},
    only={**_LLAMA_LIKE.only, "use_sliding_window": False},
)

_QWEN3 = replace(
    _LLAMA_LIKE,
    class_name="Qwen3ForCausalLM",
    fixed={**_LLAMA_LIKE.fixed, "qk_layernorm": True},
    keys={**_LLAMA_LIKE.keys, "head_dim": Key("kv_channels", 128)},
    only={**_QWEN2.only, "attention_bias": False},
    modules=_LLAMA_WITHOUT_MLP | _HEAD_NORMS | _GATED_MLP,
)

_MIXTRAL = replace(
    _LLAMA_LIKE,
    class_name="MixtralForCausalLM",
    keys={
        **_LLAMA_LIKE.keys,
        "intermediate_size": Key("moe_ffn_hidden_size"),
        "num_local_experts": Key("num_moe_experts"),
        "num_experts_per_tok": Key("moe_router_topk", 2),
        "rms_norm_eps": Key("layernorm_epsilon", 1e-5),
        "rope_theta": Key("rotary_base", 1000000),
        "sliding_window": Key("window", None),
    },
    training={**_LLAMA_LIKE.training, "router_jitter_noise": ("moe_input_jitter_eps", 0.0)},
    modules=_LLAMA_WITHOUT_MLP | _experts("block_sparse_moe", gate="w1", up="w3", down="w2"),
)

_QWEN3_MOE = replace(
    _QWEN3,
    class_name="Qwen3MoeForCausalLM",
    keys={
        **_LLAMA_LIKE.keys,
        "moe_intermediate_size": Key("moe_ffn_hidden_size"),
        "num_experts": Key("num_moe_experts"),
        "num_experts_per_tok": Key("moe_router_topk", 8),
        "norm_topk_prob": Key("moe_router_pre_softmax", False, {False: True, True: False}),
    },
    only={**_QWEN3.only, "decoder_sparse_step": 1, "mlp_only_layers": []},
    modules=_LLAMA_WITHOUT_MLP | _HEAD_NORMS | _experts("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
)

_GPT2 = Family(
    class_name="GPT2LMHeadModel",
    fixed={"activation_func": "gelu", "add_bias_linear": True},
    keys={
        "vocab_size": Key("unpadded_vocab_size"),
        "n_embd": Key("hidden_size"),
        "n_inner": Key("ffn_hidden_size", None),
        "n_layer": Key("num_layers"),
        "n_head": Key("num_attention_heads"),
        "n_positions": Key("max_position_embeddings"),
        "activation_function": Key(
            "gelu_form", "gelu_new", {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu": "erf"}
        ),
        "layer_norm_epsilon": Key("layernorm_epsilon", 1e-5),
        "tie_word_embeddings": Key("share_embeddings_and_output_weights", True),
    },
    only={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    training={
        "attn_pdrop": ("attention_dropout", 0.1),
        "embd_pdrop": ("hidden_dropout", 0.1),
        "resid_pdrop": ("hidden_dropout", 0.1),
    },
    modules={
        "transformer.wte": _EMBEDDING,
        "transformer.wpe": Module("embedding.position_embeddings.", "positions"),
        "transformer.h.{layer}.ln_1": _ATTENTION_NORM,
        "transformer.h.{layer}.attn.c_attn": Module(_QKV, "qkv", "query, key, value"),
        "transformer.h.{layer}.attn.c_proj": _PROJECTION,
        "transformer.h.{layer}.ln_2": _MLP_NORM,
        "transformer.h.{layer}.mlp.c_fc": Module(_MLP_IN, "mlp in"),
        "transformer.h.{layer}.mlp.c_proj": _MLP_OUT,
        "transformer.ln_f": _FINAL_NORM,
        "lm_head": _HEAD,
    },
    root="transformer.",
    transposed=True,
)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "mixtral": _MIXTRAL,
    "qwen3_moe": _QWEN3_MOE,
    "gpt2": _GPT2,
}
"""By `model_type`. An export takes the first that computes the run's function."""
