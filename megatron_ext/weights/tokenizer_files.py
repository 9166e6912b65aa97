"""The tokenizer's files in an export, under which transformers gives the ids that the run was trained on."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_ext.corpus.sidecar import TokenizerRecord
from megatron_ext.errors import ConfigError
from megatron_ext.files import naming, sync
from megatron_ext.messages import get_logger
from megatron_ext.preprocess.tokenize.base import Tokenizer, TokenizerSpec
from megatron_ext.preprocess.tokenize.load import load_tokenizer
from megatron_ext.weights.pretrained import COMPANIONS, read_json, same_ids, small_files
from megatron_ext.weights.saved import SavedModel

_KEPT_SETTINGS = ("bos_token", "pad_token", "unk_token", "chat_template")

log = get_logger(__name__)


@dataclass(frozen=True)
class TokenizerFiles:
    """Nothing, by default.

    Attributes:
        contents: By the name of the file.
        special_ids: For config.json.
        record: Describes the tokenizer.
    """

    contents: Mapping[str, bytes] = field(default_factory=dict)
    special_ids: Mapping[str, int | None] = field(default_factory=lambda: _special_ids(None))
    record: TokenizerRecord | None = None

    def write(self, folder: Path) -> None:
        for name, content in self.contents.items():
            with naming(folder / name):
                (folder / name).write_bytes(content)
            sync(folder / name)


def tokenizer_for(saved: SavedModel, given: TokenizerSpec | None) -> TokenizerFiles:
    """The given one, else that of the model that the run began with, else that of the run's data."""
    origin = saved.manifest and saved.manifest.origin
    trained = saved.tokenizer
    try:
        if given:
            files = _described(load_tokenizer(given))
        elif origin and origin.tokenizer and not (trained and trained.get("extends") == origin.tokenizer["digest"]):
            files = _copied(small_files(origin.name, origin.revision))
        elif trained:
            files = _described(load_tokenizer(TokenizerSpec(trained["name"], trained.get("merge_file"))))
        else:
            log.warning("the run does not record its tokenizer, so the export has none. Give it with --tokenizer.")
            return TokenizerFiles()
    except ConfigError as error:
        if given:
            raise
        raise ConfigError(f"the run's tokenizer is out of reach: {error} Give it with --tokenizer.") from None
    if trained and files.record and not same_ids(trained, files.record):
        raise ConfigError(
            f"the tokenizer {files.record['name']} is not the one that the run was trained with, which was at "
            f"{trained['name']}. Give that with --tokenizer."
        )
    return files


def _copied(folder: Path) -> TokenizerFiles:
    """A model's own files mean the same beside an export of it."""
    tokenizer = load_tokenizer(TokenizerSpec(str(folder)))
    contents = {name: (folder / name).read_bytes() for name in COMPANIONS if (folder / name).is_file()}
    return TokenizerFiles(contents, {}, tokenizer.describe())


def _described(tokenizer: Tokenizer) -> TokenizerFiles:
    """All its rules in one file, under the class that adds none: transformers would pick one by the model's family."""
    contents = {"tokenizer.json": tokenizer.as_json()}
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    if tokenizer.spec.file and tokenizer.spec.names_folder:
        template = tokenizer.spec.file.with_name("chat_template.jinja")
        if template.is_file():
            contents[template.name] = template.read_bytes()
        if (theirs := tokenizer.spec.file.with_name("tokenizer_config.json")).is_file():
            settings |= {name: value for name, value in read_json(theirs).items() if name in _KEPT_SETTINGS}
    if tokenizer.eod_token is not None:
        settings["eos_token"] = tokenizer.token_text(tokenizer.eod_token)
    settings["split_special_tokens"] = tokenizer.splits_special_tokens
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    contents["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()
    return TokenizerFiles(contents, _special_ids(tokenizer), tokenizer.describe())


def _special_ids(tokenizer: Tokenizer | None) -> dict[str, int | None]:
    if tokenizer is None:
        return {"bos_token_id": None, "eos_token_id": None}
    return {"bos_token_id": next(iter(tokenizer.frame.start), None), "eos_token_id": tokenizer.eod_token}
