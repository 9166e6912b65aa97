"""Finding a tokenizer's files. Only data is read: no code from a hub or a folder ever runs."""

import codecs
import json
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from megatron_ext.errors import ConfigError
from megatron_ext.files import read_text
from megatron_ext.preprocess.tokenize.outline import AddedToken

MAIN_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")  # in order of preference
SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")
CHAT_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
SETTINGS_UNUSED = (
    "the settings beside {path.name} change its tokens, but a file that is named stands alone. "
    "Name the folder {path.parent} to get the ids of transformers."
)
_GPT2_END_TOKEN = "<|endoftext|>"


def find(name: str) -> Path:
    """The main file of the tokenizer that a path or a Hugging Face name stands for."""
    path = Path(os.path.expanduser(name))
    if path.is_file():
        return path
    folder = path if name and path.is_dir() else _download(name)
    for file in MAIN_FILES:
        if (folder / file).is_file():
            return folder / file
    raise ConfigError(f"the tokenizer {name!r} has none of {', '.join(MAIN_FILES)}.")


def _download(name: str) -> Path:
    """The folder in which Hugging Face's cache has the tokenizer's files."""
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or name.endswith((".json", ".model", ".txt")):
        raise ConfigError(f"there is no tokenizer file or folder at {name}.")
    try:
        return snapshot(name, [*MAIN_FILES, *SETTINGS, *CHAT_TEMPLATES.values(), "merges.txt"])
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"the tokenizer {name!r} is no file or folder, and the hub did not give it: {reason}"
        ) from None


def snapshot(name: str, files: list[str], revision: str | None = None) -> Path:
    """The cache's folder with those of `files` that the hub has. Offline, a tokenizer.json is vocabulary enough."""
    import huggingface_hub
    from tqdm.auto import tqdm

    class NoBar(tqdm):  # type: ignore[type-arg]
        """The hub's library shows bars even for files that it has already."""

        monitor_interval = 0  # that thread would keep the workers from forking

        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)

    fetch = partial(huggingface_hub.snapshot_download, name, revision=revision, tqdm_class=NoBar)
    try:
        return Path(fetch(allow_patterns=files))
    except OSError as error:
        cached = getattr(error, "snapshot_path", None)
        if not cached or not Path(cached, MAIN_FILES[0]).is_file():
            raise
    needed = [each for each in files if each not in (*MAIN_FILES, "merges.txt")]
    return Path(fetch(allow_patterns=needed, local_files_only=True))


def read_bytes(path: Path) -> bytes:
    """A tokenizer's file, without a byte-order mark."""
    try:
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise ConfigError(f"the tokenizer file {path} cannot be read: {error.strerror}.") from None


def chat_templates_of(folder: Path | None) -> dict[str, str]:
    """A tokenizer's, by name. As in transformers, files of their own replace all that its settings have."""
    if folder is None:
        return {}
    paths = {name: folder / file for name, file in CHAT_TEMPLATES.items()}
    own = {name: read_text(path) for name, path in paths.items() if path.is_file()}
    if "default" in own or not (folder / SETTINGS[0]).is_file():
        return own
    return chat_templates_in(folder / SETTINGS[0]) | own


def chat_templates_in(path: Path) -> dict[str, str]:
    """By name. A JSON file may list one for tools beside the default."""
    text = read_text(path)
    if path.suffix.lower() != ".json":
        return {"default": text}
    try:
        found = json.loads(text).get("chat_template") or []
        if isinstance(found, str):
            return {"default": found}
        return {each["name"]: each["template"] for each in found if each["name"] in CHAT_TEMPLATES}
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise ConfigError(f'{path} has no "chat_template" as transformers writes it: {error!r}.') from None


def gpt2_json(vocab_file: Path, merge_file: Path, *, match_end_token: bool) -> bytes:
    """The tokenizer.json that GPT-2's two files stand for. Receipts hold a digest of these very bytes.

    With `match_end_token`, GPT-2's EOS token is a special token. To RoBERTa, it is an entry like any other.
    """
    try:
        vocab = msgspec.json.decode(read_bytes(vocab_file), type=dict[str, int])
        lines = [line.decode() for line in read_bytes(merge_file).splitlines()]
    except ValueError as error:
        raise ConfigError(f"{vocab_file} and {merge_file} are not a GPT-2 vocabulary and its merges: {error}") from None
    merges = [line for line in lines if line.strip() and not line.startswith("#version")]
    added_tokens = []
    if match_end_token and _GPT2_END_TOKEN in vocab:
        added_tokens.append(AddedToken(vocab[_GPT2_END_TOKEN], _GPT2_END_TOKEN, special=True))
    return byte_level_json(vocab, merges, added_tokens)


def byte_level_json(vocab: dict[str, int], merges: list[str], added_tokens: list[AddedToken]) -> bytes:
    """A tokenizer.json that splits text as GPT-2 does."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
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
