"""The tokenizer.json that a SentencePiece model stands for in a folder with settings.

transformers does not run such a model, but converts it, and each class in its own way. So the ids can differ from
those of the model alone: at special tokens in a text, at its first space, and in what is normalised.
"""

import base64
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from megatron_ext.errors import ConfigError
from megatron_ext.preprocess.tokenize import files
from megatron_ext.preprocess.tokenize.outline import AddedToken
from megatron_ext.preprocess.tokenize.settings import FolderSettings, special

_SPACE = "\u2581"
_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4  # the types of pieces
_UNIGRAM, _BPE = 1, 2  # the types of models

_Json = dict[str, object]
_Proto = Any  # protobuf makes the class ModelProto as it runs


class Conversion(NamedTuple):
    """A tokenizer.json, the model's own vocabulary, the settings with what the model adds to them, and warnings."""

    tokenizer_json: bytes
    pieces: dict[str, int]
    settings: FolderSettings
    warnings: list[str]


def convert(path: Path, settings: FolderSettings) -> Conversion:
    """Convert the model at `path` as the class in `settings` does."""
    proto = _read(path)
    trainer = proto.trainer_spec
    warnings = []
    matched_types = [_CONTROL]
    if settings.family == "Llama":
        steps = _llama(proto, settings)
        matched_types.append(_USER_DEFINED)
        if trainer.model_type != _BPE or not trainer.byte_fallback:
            warnings.append(
                f"Llama's class takes {path.name} for BPE with byte fallback, which it is not, and so may split text "
                "otherwise and drop unknown characters. Name that file to use it as it is."
            )
    elif settings.family == "T5":
        steps = _t5(proto, settings)
    else:
        steps = _plain(proto, settings)
        ids = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
        own = {role: special(proto.pieces[number].piece) for role, number in ids.items() if number >= 0}
        settings = replace(settings, named={**own, **settings.named})
        if proto.normalizer_spec.add_dummy_prefix:
            numbered = {
                key: msgspec.structs.replace(token, normalized=False) for key, token in settings.numbered.items()
            }
            settings = replace(settings, numbered=numbered)
        if settings.family:
            warnings.append(
                f"the class {settings.family}Tokenizer may have rules of its own for {path.name}, which are not "
                "applied. Load it with transformers, and let save_pretrained write a tokenizer.json."
            )
    matched = [
        AddedToken(-1, piece.piece, special=piece.type == _CONTROL)
        for piece in proto.pieces
        if piece.type in matched_types
    ]
    tokenizer_json = msgspec.json.encode({"version": "1.0", "added_tokens": [], **steps})
    return Conversion(tokenizer_json, _ids(proto), replace(settings, fallback_extra=matched), warnings)


def standing_alone(path: Path) -> bytes:
    """The tokenizer.json for a model that is used without settings, so that nothing is added to a text."""
    return msgspec.json.encode({"version": "1.0", "added_tokens": [], **_plain(_read(path), FolderSettings())})


def _read(path: Path) -> _Proto:
    try:
        from google.protobuf.message import DecodeError
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    except ImportError:
        raise ConfigError(f"{path} needs two packages: pip install sentencepiece protobuf") from None
    try:
        proto = ModelProto.FromString(files.read_bytes(path))
    except DecodeError as error:
        raise ConfigError(f"{path} is not a SentencePiece model: {error}") from None
    if not proto.pieces:
        raise ConfigError(f"{path} is not a SentencePiece model: it has no pieces.")
    return proto


def _llama(proto: _Proto, settings: FolderSettings) -> _Json:
    scheme = "always" if settings.legacy else "first"
    if settings.add_prefix_space is False:
        scheme = "never"
    return {
        "pre_tokenizer": _metaspace(scheme, split=False),
        "model": _bpe(proto, list(_ids(proto))),
        "decoder": _decoder(strip=scheme != "never"),
    }


def _t5(proto: _Proto, settings: FolderSettings) -> _Json:
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(settings.extra_ids))]
    return {
        "normalizer": _sequence("normalizers", _character_map(proto)),
        "pre_tokenizer": _sequence("pretokenizers", [{"type": "WhitespaceSplit"}, _metaspace("always", split=True)]),
        "model": _unigram(proto, sentinels) | {"unk_id": 2, "byte_fallback": False},
        "decoder": _metaspace("always", split=True),
    }


def _plain(proto: _Proto, settings: FolderSettings) -> _Json:
    """As near to what SentencePiece does as `tokenizers` comes."""
    rules = proto.normalizer_spec
    legacy = settings.legacy is not False
    normalizers = _character_map(proto)
    pre_tokenizers = []
    if rules.remove_extra_whitespaces:
        normalizers += [_replace({"Regex": r"\A +| +\z"}, ""), _replace({"Regex": " {2,}"}, " ")]
    if rules.escape_whitespaces:
        normalizers.append(_replace({"String": " "}, _SPACE))
    if rules.add_dummy_prefix:
        pre_tokenizers.append(_metaspace("always" if legacy else "first", split=False))
        if legacy:  # Metaspace adds no prefix to a text that begins with a space
            normalizers.append(_replace({"Regex": rf"\A{_SPACE}"}, _SPACE * 2))
    whole = sorted((piece.piece for piece in proto.pieces if piece.type == _USER_DEFINED), key=len, reverse=True)
    if whole:
        pattern = {"Regex": "|".join(map(re.escape, whole))}
        pre_tokenizers.append({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False})

    if proto.trainer_spec.model_type == _UNIGRAM:
        model = _unigram(proto, [])
    else:
        best_first = sorted((piece for piece in proto.pieces if piece.type == _NORMAL), key=lambda piece: -piece.score)
        model = _bpe(proto, [piece.piece for piece in best_first])
        model |= {"unk_token": proto.trainer_spec.unk_piece, "ignore_merges": bool(whole)}
    return {
        "normalizer": _sequence("normalizers", normalizers),
        "pre_tokenizer": _sequence("pretokenizers", pre_tokenizers),
        "model": model,
        "decoder": _decoder(strip=rules.add_dummy_prefix),
    }


def _ids(proto: _Proto) -> dict[str, int]:
    return {piece.piece: number for number, piece in enumerate(proto.pieces)}


def _bpe(proto: _Proto, ranked: list[str]) -> _Json:
    """A model stores no merges. They are all the ways to make one of the `ranked` pieces from two others."""
    known = set(ranked)
    cuts = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    return {
        "type": "BPE",
        "vocab": _ids(proto),
        "merges": [pair for pair in cuts if known.issuperset(pair)],
        "fuse_unk": True,
        "byte_fallback": proto.trainer_spec.byte_fallback,
    }


def _unigram(proto: _Proto, more_pieces: list[str]) -> _Json:
    return {
        "type": "Unigram",
        "vocab": [(piece.piece, piece.score) for piece in proto.pieces] + [(piece, 0.0) for piece in more_pieces],
        "unk_id": proto.trainer_spec.unk_id,
        "byte_fallback": proto.trainer_spec.byte_fallback,
    }


def _character_map(proto: _Proto) -> list[_Json]:
    table = proto.normalizer_spec.precompiled_charsmap
    return [{"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}] if table else []


def _metaspace(scheme: str, *, split: bool) -> _Json:
    return {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": split}


def _replace(pattern: dict[str, str], content: str) -> _Json:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _sequence(key: str, steps: list[_Json]) -> _Json | None:
    return {"type": "Sequence", key: steps} if steps else None


def _decoder(*, strip: bool) -> _Json | None:
    steps: list[_Json] = [_replace({"String": _SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if strip:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return _sequence("decoders", steps)
