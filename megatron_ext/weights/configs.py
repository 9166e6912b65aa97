"""From a config.json to an `Architecture`, and back."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias, cast

import msgspec

from megatron_ext import limits
from megatron_ext.errors import ConfigError, whole
from megatron_ext.runfolder.architecture import PLAIN, Architecture, Difference
from megatron_ext.weights.families import FAMILIES, REQUIRED, Family, Key

Config: TypeAlias = Mapping[str, Any]
"""The content of a config.json."""

_LLAMA_3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
"""Megatron has these built in, and takes only the factor."""

_USUAL_BALANCING = 0.001
_NEVER = {
    "quantization_config": "its weights are quantized. Take the model that it was made from",
    "auto_map": "it comes with code of its own, which may compute another function",
}
_LARGEST = {
    **dict.fromkeys(("num_layers", "num_attention_heads", "num_query_groups"), limits.LAYERS),
    **dict.fromkeys(("num_moe_experts", "moe_router_topk"), limits.LAYERS),
    **dict.fromkeys(("hidden_size", "ffn_hidden_size", "moe_ffn_hidden_size", "kv_channels"), limits.WIDTH),
    "unpadded_vocab_size": limits.WIDTH,
    "max_position_embeddings": limits.SEQ_LENGTH,
    "window": limits.SEQ_LENGTH,
}
_DERIVED = ("num_query_groups", "kv_channels", "ffn_hidden_size", "window")  # null leaves these to the other sizes
_REPLACED_IN_AN_EXPORT = ("rope_parameters", "transformers_version", "_name_or_path")


def family_of(config: Config) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ConfigError(f"its model_type is {model_type!r:.100}, and the known ones are {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]


def read(config: Config) -> Architecture:
    """The model that transformers would build, with no padding. A setting that we cannot honour is refused."""
    family = family_of(config)
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise ConfigError(f"its rope settings are {rope!r:.100}, and no mapping.")
    values = {**config, **{name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}}
    for name, other in (("num_experts", "num_local_experts"), ("num_local_experts", "num_experts")):
        if other in config:  # the versions of transformers disagree on this name
            values.setdefault(name, config[other])
    _check_can_be_honoured(family, values)
    if family.layer_types_overrule_window and values.get("layer_types"):  # which are all full
        values["sliding_window"] = None
    has_only_qkv_bias = family.has_spare_bias and values.get("attention_bias") is True and not values.get("mlp_bias")
    if has_only_qkv_bias:
        values["attention_bias"] = False

    settings: dict[str, Any] = {"add_qkv_bias": True} if has_only_qkv_bias else {}
    for name, key in family.keys.items():
        value = _setting(name, key, values)
        if settings.setdefault(key.setting, value) != value:
            names = [each for each, other in family.keys.items() if other.setting == key.setting]
            raise ConfigError(f"{' and '.join(names)} differ, and Megatron has one setting for both.")
    if "rope_theta" in family.keys:
        settings["rotary_scaling"] = _rope_scaling(rope)
    fields = msgspec.structs.asdict(PLAIN) | {**family.fixed, **_with_derived(settings)}
    try:
        return msgspec.convert(fields, Architecture)
    except msgspec.ValidationError as error:
        raise ConfigError(f"a setting has the wrong type: {error}.") from None


def training_defaults(config: Config) -> dict[str, float]:
    """Keywords of `build_gpt` for the dropout, noise and balancing loss that the model asks for."""
    defaults = {"hidden_dropout": 0.0}
    for name, (keyword, default) in family_of(config).training.items():
        value = config.get(name, default) or 0.0
        if value or keyword.endswith("dropout"):
            defaults[keyword] = value
    model = read(config)
    weight = config.get("router_aux_loss_coef", _USUAL_BALANCING) or 0.0
    if model.num_moe_experts and weight:
        # Megatron's loss is 1 for each evenly loaded layer. That of transformers is top-k, for all layers together.
        defaults["moe_aux_loss_coeff"] = weight * cast(int, model.moe_router_topk) / cast(int, model.num_layers)
    return defaults


def write(model: Architecture, earlier: Config | None, prefers_qwen2: bool = True) -> dict[str, Any]:
    """The config.json under which transformers computes the same function, but for the vocabulary's padding.

    Args:
        model: The settings.
        earlier: The config.json that the run began with. Its family is kept if it still fits, and its other keys then.
        prefers_qwen2: To a Llama with a spare bias. transformers gives each qwen2 model Qwen's way of splitting text.
    """
    attempts: list[tuple[str, Config]] = [(model_type, {}) for model_type in FAMILIES]
    if prefers_qwen2 and model.add_qkv_bias and not model.add_bias_linear:
        attempts.insert(0, ("qwen2", {}))
    if earlier:
        kept = {name: value for name, value in earlier.items() if name not in _REPLACED_IN_AN_EXPORT}
        if family_of(earlier).layer_types_overrule_window:
            kept.pop("layer_types", None)
        attempts.insert(0, (earlier["model_type"], kept))
    misfits: dict[str, list[Difference]] = {}
    for model_type, kept_keys in attempts:
        with suppress(ConfigError):  # the family needs a size that the model does not have
            config = {**kept_keys, **_written(model_type, model, kept_keys)}
            misfits[model_type] = differences(read(config), model)
            if not misfits[model_type]:
                return config
    if not misfits:
        raise ConfigError("the run's model is not Megatron's GPT model, so transformers has no class for it.")
    nearest = min(misfits, key=lambda model_type: len(misfits[model_type]))
    listed = ", and ".join(f"{name} {theirs}, where the run has {ours}" for name, theirs, ours in misfits[nearest])
    raise ConfigError(f"no family of transformers computes this model. The nearest is {nearest}, which has {listed}.")


def differences(pretrained: Architecture, model: Architecture) -> list[Difference]:
    """Between what a config.json describes and a model of ours, whose padding is left aside."""
    unpadded = msgspec.structs.replace(model, vocab_size=model.unpadded_vocab_size, padding_is_masked=False)
    return list(pretrained.without_idle().differences(unpadded.without_idle()))


def _check_can_be_honoured(family: Family, values: Config) -> None:
    for name, reason in _NEVER.items():
        if values.get(name):
            raise ConfigError(f"it has {name}: {reason}.")
    for name, harmless in {**family.only, "is_causal": True, "use_bidirectional_attention": False}.items():
        if values.get(name) not in (None, harmless):
            raise ConfigError(f"it has {name}={values[name]!r:.100}, and only {harmless!r} can be honoured.")
    if any(kind != "full_attention" for kind in values.get("layer_types") or ()):
        raise ConfigError("its layer_types are not all 'full_attention', which cannot be honoured.")


def _setting(name: str, key: Key, values: Config) -> object:
    value = values.get(name, key.default)
    if value is REQUIRED:
        raise ConfigError(f"it lacks {name}.")
    if key.meanings:
        for spelling, meaning in key.meanings.items():
            if value == spelling:
                return meaning
        raise ConfigError(f"it has {name}={value!r:.100}, and only {list(key.meanings)} can be honoured.")
    if isinstance(key.default, bool) and not isinstance(value, bool):
        raise ConfigError(f"it has {name}={value!r:.100}, which must be true or false.")
    if key.setting == "rotary_base":
        if isinstance(value, float) and 1 < value < math.inf:
            return int(value) if value.is_integer() else value
        return whole(name, value)
    if key.setting in _LARGEST and not (value is None and key.setting in _DERIVED):
        return whole(name, value, maximum=_LARGEST[key.setting])
    return value


def _rope_scaling(rope: Config) -> float | bool:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return False
    if kind != "llama3":
        raise ConfigError(f"its rope_type is {kind!r:.100}, and only 'default' and 'llama3' can be honoured.")
    for name, built_in in _LLAMA_3_ROPE.items():
        if rope.get(name) != built_in:
            raise ConfigError(f"its rope has {name}={rope.get(name)!r:.100}, and Megatron's is always {built_in}.")
    if not isinstance(rope.get("factor"), int | float):
        raise ConfigError("its rope scaling lacks a factor.")
    return float(rope["factor"])


def _with_derived(given: Config) -> dict[str, Any]:
    settings = {name: value for name, value in given.items() if value is not None}
    settings.setdefault("num_query_groups", settings["num_attention_heads"])
    settings.setdefault("kv_channels", settings["hidden_size"] // settings["num_attention_heads"])
    settings.setdefault("ffn_hidden_size", settings.get("moe_ffn_hidden_size", 4 * settings["hidden_size"]))
    settings["vocab_size"] = settings["unpadded_vocab_size"]
    settings.setdefault("gelu_form", None)
    if window := settings.pop("window", None):
        settings["further_settings"] = {"window_size": [window - 1, 0]}
    return settings


def _written(model_type: str, model: Architecture, earlier: Config) -> dict[str, Any]:
    """With the keys of transformers 4, which version 5 reads too."""
    family = FAMILIES[model_type]
    settings = msgspec.structs.asdict(model)
    window = (model.further_settings or {}).get("window_size")
    settings["window"] = int(window[0] or 0) + 1 if isinstance(window, list) else None
    config: dict[str, Any] = {"architectures": [family.class_name], "model_type": model_type}
    for name, key in family.keys.items():
        config[name] = settings[key.setting]
        if key.meanings:
            spellings = [each for each, meaning in key.meanings.items() if meaning == config[name]]
            config[name] = earlier[name] if earlier.get(name) in spellings else next(iter(spellings or key.meanings))
    if family.has_spare_bias and model.add_qkv_bias:
        config["attention_bias"] = True
    if "rope_theta" in family.keys:
        config["rope_scaling"] = None
        if model.rotary_scaling:
            config["rope_scaling"] = {"rope_type": "llama3", "factor": model.rotary_scaling, **_LLAMA_3_ROPE}
    return config
