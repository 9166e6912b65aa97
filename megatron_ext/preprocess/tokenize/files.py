"""Finding a tokenizer's files and its end token. Only data is read: no code from a hub or a folder ever runs."""

import codecs
import json
import os
import re
from pathlib import Path

import msgspec

from megatron_ext.errors import ConfigError
from megatron_ext.preprocess.tokenize.outline import AddedToken

_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")  # in order of preference
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_GPT2_END_TOKEN = "<|endoftext|>"
_CUSTOMARY_END_TOKENS = (_GPT2_END_TOKEN, "<|end_of_text|>", "</s>", "<eos>")


def find(name: str) -> Path:
    """The main file of the tokenizer that a path or a Hugging Face name stands for."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    folder = path if path.is_dir() else _download(name)
    for file in _FILES:
        if (folder / file).is_file():
            if file == "vocab.json":
                _check_is_gpt2(folder, name)
            return folder / file
    raise ConfigError(f"the tokenizer {name!r} has none of {', '.join(_FILES)}.")


def _check_is_gpt2(folder: Path, name: str) -> None:
    """A vocabulary and merges do not say how text is split, so they stand for GPT-2's way unless settings differ."""
    settings = _settings(folder / "tokenizer_config.json")
    differences = [key for key in ("add_bos_token", "add_eos_token", "add_prefix_space") if settings.get(key)]
    added_tokens = settings.get("added_tokens_decoder")
    if isinstance(added_tokens, dict) and len(added_tokens) > 1:
        differences.append("added tokens")
    tokenizer_class = str(settings.get("tokenizer_class", "GPT2"))
    if not tokenizer_class.startswith("GPT2"):
        differences.append(tokenizer_class)
    if differences:
        raise ConfigError(
            f"the tokenizer {name!r} has no tokenizer.json, and its settings are not GPT-2's ({differences[0]}). "
            "Load it with transformers, and let save_pretrained write that file."
        )


def _settings(path: Path) -> dict[str, object]:
    """A file of settings. Its keys and their types vary with the version of transformers that wrote it."""
    if not os.path.isfile(path):
        return {}
    try:
        return {**json.loads(read_bytes(path))}
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path} is not a JSON object: {error}") from None


def _download(name: str) -> Path:
    """The folder in which Hugging Face's cache has the tokenizer's files."""
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or name.endswith((".json", ".model", ".txt")):
        raise ConfigError(f"there is no tokenizer file or folder at {name}.")
    import huggingface_hub
    from tqdm import tqdm

    monitor_interval = tqdm.monitor_interval
    tqdm.monitor_interval = 0  # that thread would keep the workers from forking
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=[*_FILES, *_SETTINGS, "merges.txt"]))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"the tokenizer {name!r} is no file or folder, and the hub did not give it: {reason}"
        ) from None
    finally:
        tqdm.monitor_interval = monitor_interval


def read_bytes(path: Path) -> bytes:
    """A tokenizer's file, without a byte-order mark."""
    try:
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise ConfigError(f"the tokenizer file {path} cannot be read: {error.strerror}.") from None


def gpt2_json(vocab_file: Path, merge_file: Path) -> bytes:
    """The tokenizer.json that GPT-2's two files stand for. Receipts hold a digest of these very bytes."""
    try:
        vocab = msgspec.json.decode(read_bytes(vocab_file), type=dict[str, int])
        lines = [line.decode() for line in read_bytes(merge_file).splitlines()]
    except ValueError as error:
        raise ConfigError(f"{vocab_file} and {merge_file} are not a GPT-2 vocabulary and its merges: {error}") from None
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    merges = [line for line in lines if line.strip() and not line.startswith("#version")]
    added_tokens = []
    if _GPT2_END_TOKEN in vocab:
        added_tokens.append(AddedToken(vocab[_GPT2_END_TOKEN], _GPT2_END_TOKEN, special=True))
    return msgspec.json.encode(
        {
            "version": "1.0",
            "added_tokens": added_tokens,
            "normalizer": None,
            "pre_tokenizer": byte_level,
            "post_processor": None,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        }
    )


def end_token(main_file: Path, vocab: dict[str, int], added_tokens: list[str]) -> int | None:
    """The end token that the tokenizer's settings name; without settings, its only token with a customary name.

    Args:
        main_file: What `find` gave.
        vocab: The id of every token.
        added_tokens: The texts of the added tokens.
    """
    named = _named_end_token(main_file)
    if named is None:
        customary = [token for token in _CUSTOMARY_END_TOKENS if token in added_tokens]
        return vocab[customary[0]] if len(customary) == 1 else None
    if isinstance(named, str):
        return vocab.get(named)
    if isinstance(named, int):
        return named
    return None  # a list of several


def _named_end_token(main_file: Path) -> object:
    """What the first file of settings that speaks of an end token says: its text, its id, or a list of ids."""
    if main_file.name not in _FILES:
        return None  # the settings beside it may be those of another tokenizer
    for file in _SETTINGS:
        settings = _settings(main_file.with_name(file))
        token = settings.get("eos_token", settings.get("eos_token_id"))
        if isinstance(token, dict):
            token = token.get("content")
        if token is not None:
            return token
    return None
