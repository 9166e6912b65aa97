"""What the small files beside a vocabulary say, and which of them wins. The rules are those of transformers 5."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from megatron_ext.errors import ConfigError
from megatron_ext.preprocess.tokenize import files
from megatron_ext.preprocess.tokenize.outline import AddedToken

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_GPT2 = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}

_DEFAULT_TOKENS = {
    "GPT2": _GPT2,
    "GPTNeoX": _GPT2 | {"pad_token": "<|padding|>"},
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "Roberta": _LLAMA | {"sep_token": "</s>", "pad_token": "<pad>", "cls_token": "<s>", "mask_token": "<mask>"},
    "Llama": _LLAMA,
    "Gemma": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "T5": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
}
"""The tokenizer classes that we know, and the tokens that each has where no file names others."""

_FAMILY_OF_MODEL = {
    **dict.fromkeys(("gpt2", "gptj", "gpt_neo", "opt"), "GPT2"),
    **dict.fromkeys(("qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2"),
    **dict.fromkeys(("roberta", "bart"), "Roberta"),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "Gemma"),
    "gpt_neox": "GPTNeoX",
    "t5": "T5",
}
_OVERRULING_MODELS = {
    **dict.fromkeys(("gpt_bigcode", "mistral", "mixtral", "phi3", "phimoe", "nemotron", "jamba"), ""),
    "qwen2": "Qwen2",
}
"""For these types of model, transformers does not believe the class that the settings name."""
_PLAIN_CLASSES = ("PreTrained", "TokenizersBackend")


class Claim(NamedTuple):
    """A file says that a token exists, and perhaps which id it has."""

    file: str
    content: str
    id: int | None


@dataclass(frozen=True, kw_only=True)
class FolderSettings:
    """A folder's settings. The default is a folder without any."""

    family: str = ""
    """The tokenizer class without its "TokenizerFast". Empty for the plain class, which adds nothing of its own."""
    model_type: str = ""
    named: Mapping[str, AddedToken | None] = field(default_factory=dict)
    """By role, such as "eos_token". None switches off the class's default."""
    numbered: Mapping[int, AddedToken] = field(default_factory=dict)
    """The added tokens, by the id that the settings want for them."""
    lists_all_added: bool = False
    """There is an added_tokens_decoder, which replaces special_tokens_map.json and added_tokens.json."""
    extra: list[AddedToken] | None = None
    """The special tokens without a role in tokenizer_config.json."""
    fallback_extra: list[AddedToken] = field(default_factory=list)
    """Those that count if `extra` is None."""
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    extra_ids: int = 100
    split_special_tokens: bool = False
    claims: list[Claim] = field(default_factory=list)
    """Every token that a file lists, whether or not that file wins."""
    end_claims: list[tuple[str, str | list[int]]] = field(default_factory=list)
    """Each file that names an EOS token, with its text or its possible ids."""
    model_vocab_size: int | None = None

    @property
    def is_known_family(self) -> bool:
        """Such a class builds its tokenizer anew, and takes only parts of a tokenizer.json."""
        return self.family in _DEFAULT_TOKENS

    def tokens_by_role(self) -> dict[str, AddedToken]:
        """With the class's defaults, in the order in which new ones get their ids."""
        defaults = {role: special(text) for role, text in _DEFAULT_TOKENS.get(self.family, {}).items()}
        tokens = {**dict.fromkeys(_ROLES), **defaults, **self.named}
        return {role: token for role, token in tokens.items() if token and token.content}


def special(content: str) -> AddedToken:
    """A special token that has no id yet."""
    return AddedToken(-1, content, special=True)


def read_settings(folder: Path) -> FolderSettings:
    """The settings in a folder. Any of its files may be missing."""
    config, token_map, added, model = (_read_object(folder / name) for name in files.SETTINGS)
    try:
        return _combine(config, token_map, added, model)
    except (ValueError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"the tokenizer's settings in {folder} are not as transformers writes them: {error}. "
            f"Check {', '.join(name for name in files.SETTINGS if (folder / name).exists())}."
        ) from None


def _combine(
    config: dict[str, Any], token_map: dict[str, Any], added: dict[str, Any], model: dict[str, Any]
) -> FolderSettings:
    added = msgspec.convert(added, dict[str, int])
    lists_all_added = "added_tokens_decoder" in config
    named = _named(config)
    extra = _extra(config)
    mapped_named = _named(token_map)
    mapped_extra = _extra(token_map) or []
    numbered = {int(number): _token(token) for number, token in (config.get("added_tokens_decoder") or {}).items()}
    claims = [Claim("tokenizer_config.json", token.content, number) for number, token in numbered.items()]
    claims += [Claim("added_tokens.json", content, number) for content, number in added.items()]
    claims += [
        Claim("special_tokens_map.json", token.content, None)
        for token in [*mapped_named.values(), *mapped_extra]
        if token and token.content
    ]
    end_claims = _end_claims(
        {"tokenizer_config.json": config, "special_tokens_map.json": token_map, "config.json": model}
    )

    fallback_extra = []
    if not lists_all_added:
        named |= mapped_named
        if isinstance(token_map.get("extra_special_tokens"), list):
            extra = [*(extra or []), *mapped_extra]
        fallback_extra = mapped_extra
        specials = {token.content for token in [*named.values(), *(extra or [])] if token}
        for content, number in added.items():
            is_special = content in specials
            numbered[number] = AddedToken(number, content, normalized=not is_special, special=is_special)

    return FolderSettings(
        family=_family(config, model),
        model_type=str(model.get("model_type") or ""),
        named=named,
        numbered=numbered,
        lists_all_added=lists_all_added,
        extra=extra,
        fallback_extra=fallback_extra,
        add_bos_token=_switch(config, "add_bos_token"),
        add_eos_token=_switch(config, "add_eos_token"),
        add_prefix_space=_switch(config, "add_prefix_space"),
        legacy=_switch(config, "legacy"),
        extra_ids=int(config.get("extra_ids", FolderSettings.extra_ids)),
        split_special_tokens=bool(config.get("split_special_tokens")),
        claims=claims,
        end_claims=end_claims,
        model_vocab_size=msgspec.convert(model.get("vocab_size"), int | None),
    )


def _read_object(path: Path) -> dict[str, Any]:
    """Its keys and their types vary with the version of transformers that wrote it."""
    if path.is_symlink() or path.exists():
        try:
            return {**json.loads(files.read_bytes(path))}
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{path} is not a JSON object: {error}") from None
    return {}


def _switch(config: dict[str, Any], key: str) -> bool | None:
    return None if config.get(key) is None else bool(config[key])


def _family(config: dict[str, Any], model: dict[str, Any]) -> str:
    model_type = model.get("model_type", "")
    if model_type in _OVERRULING_MODELS:
        return _OVERRULING_MODELS[model_type]
    name = config.get("tokenizer_class") or model.get("tokenizer_class")
    if not name:
        return _FAMILY_OF_MODEL.get(model_type, "")
    family = str(name).removesuffix("Fast").removesuffix("Tokenizer")
    return "" if family in _PLAIN_CLASSES else family


def _token(value: Any, *, is_special: bool = False) -> AddedToken:
    """A token is written as its text, or as an object with switches."""
    if isinstance(value, str):
        return special(value)
    is_special = is_special or bool(value.get("special"))
    return msgspec.convert({"normalized": not is_special, **value, "id": -1, "special": is_special}, AddedToken)


def _named(settings: dict[str, Any]) -> dict[str, AddedToken | None]:
    values = {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(settings.get("extra_special_tokens"), dict):
        values |= settings["extra_special_tokens"]
    named: dict[str, AddedToken | None] = {}
    for role, value in values.items():
        if isinstance(value, str | dict):
            named[role] = _token(value, is_special=True)
        elif value is None:
            named[role] = None
    return named


def _extra(settings: dict[str, Any]) -> list[AddedToken] | None:
    values = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    if isinstance(values, list):
        return [_token(value, is_special=True) for value in values]
    return [] if "additional_special_tokens" in settings else None


def _end_claims(by_file: dict[str, dict[str, Any]]) -> list[tuple[str, str | list[int]]]:
    claims: list[tuple[str, str | list[int]]] = []
    for file, settings in by_file.items():
        value = settings.get("eos_token") or settings.get("eos_token_id")
        if isinstance(value, int):
            claims.append((file, [value]))
        elif isinstance(value, list):
            claims.append((file, msgspec.convert(value, list[int])))
        elif value:
            claims.append((file, _token(value).content))
    return claims
