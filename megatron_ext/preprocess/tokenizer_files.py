"""Finding a tokenizer's files and its end token. Only data is read: no code from a hub or a folder ever runs."""

import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from megatron_ext.errors import ConfigError

_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")  # in order of preference
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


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
    others = [key for key in ("add_bos_token", "add_eos_token", "add_prefix_space") if settings.get(key)]
    others += ["added tokens"] * (len(settings.get("added_tokens_decoder", ())) > 1)
    kind = str(settings.get("tokenizer_class", "GPT2"))
    others += [] if kind.startswith("GPT2") else [kind]
    if others:
        raise ConfigError(
            f"the tokenizer {name!r} has no tokenizer.json, and its settings are not GPT-2's ({others[0]}). "
            "Load it with transformers, and let save_pretrained write that file."
        )


def _settings(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(read_bytes(path))} if os.path.isfile(path) else {}
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path} is not a JSON object: {error}") from None


def _download(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or name.endswith((".json", ".model", ".txt")):
        raise ConfigError(f"there is no tokenizer file or folder at {name}.")
    import huggingface_hub
    from tqdm import tqdm

    before, tqdm.monitor_interval = tqdm.monitor_interval, 0  # that thread would keep the workers from forking
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=[*_FILES, *_SETTINGS, "merges.txt"]))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"the tokenizer {name!r} is no file or folder, and the hub did not give it: {reason}"
        ) from None
    finally:
        tqdm.monitor_interval = before


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise ConfigError(f"the tokenizer file {path} cannot be read: {error.strerror}.") from None


def gpt2_json(vocab_file: Path, merge_file: Path) -> bytes:
    """The tokenizer.json that GPT-2's two files stand for."""
    try:
        vocab = msgspec.json.decode(read_bytes(vocab_file), type=dict[str, int])
        lines = [line.decode() for line in read_bytes(merge_file).splitlines()]
    except ValueError as error:
        raise ConfigError(f"{vocab_file} and {merge_file} are not a GPT-2 vocabulary and its merges: {error}") from None
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    merges = [line for line in lines if line.strip() and not line.startswith("#version")]
    return msgspec.json.encode(
        {
            "version": "1.0",
            "added_tokens": [{"id": vocab[t], "content": t, **flags} for t in _END_TOKENS[:1] if t in vocab],
            "normalizer": None,
            "pre_tokenizer": byte_level,
            "post_processor": None,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        }
    )


def end_token(main_file: Path, vocab: dict[str, int], added: list[str]) -> int | None:
    """The one that the tokenizer's settings name; without settings, its only token with a customary name."""
    for file in _SETTINGS if main_file.name in _FILES else ():
        settings = _settings(main_file.with_name(file))
        token = settings.get("eos_token", settings.get("eos_token_id"))
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and token in vocab:
            return vocab[token]
        if isinstance(token, int):
            return token
        if token is not None:
            return None
    customary = [token for token in _END_TOKENS if token in added]
    return vocab[customary[0]] if len(customary) == 1 else None
