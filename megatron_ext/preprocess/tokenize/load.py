"""Choosing the tokenizer that a name stands for."""

from dataclasses import replace
from typing import get_args

from megatron_ext.errors import ConfigError, one_of
from megatron_ext.preprocess.tokenize import files
from megatron_ext.preprocess.tokenize.base import Engine, Tokenizer, TokenizerSpec
from megatron_ext.preprocess.tokenize.huggingface import HuggingFaceTokenizer
from megatron_ext.preprocess.tokenize.simple import ByteTokenizer, SentencePieceTokenizer


def load_tokenizer(spec: TokenizerSpec) -> Tokenizer:
    """Find the tokenizer's files, on the hub if need be, and read them."""
    one_of("engine", spec.engine, get_args(Engine))
    if spec.name == "bytes":
        _check_no_choices(spec)
        return ByteTokenizer(spec)
    path = spec.file or files.find(spec.name)
    spec = replace(spec, file=path)
    has_settings = spec.names_folder and any(path.with_name(name).exists() for name in files.SETTINGS)
    if path.suffix == ".model" and (spec.merge_file or not has_settings):
        _check_no_choices(spec)
        return SentencePieceTokenizer(spec, path)
    return HuggingFaceTokenizer(spec, path)


def _check_no_choices(spec: TokenizerSpec) -> None:
    if spec.engine != "auto" or spec.merge_file:
        raise ConfigError(f"the tokenizer {spec.name!r} has no choice of engine and no merge file.")
