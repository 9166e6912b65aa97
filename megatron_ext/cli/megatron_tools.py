"""The command lines of Megatron's tools/preprocess_data.py and tools/merge_datasets.py, on top of ours."""

import sys
from dataclasses import dataclass
from typing import Literal, TypeAlias

from megatron_ext.cli import guarded, main
from megatron_ext.errors import ConfigError
from megatron_ext.messages import NOTE, get_logger
from megatron_ext.options import REQUIRED, Options, Parser, PositiveInt, option
from megatron_ext.options.parser import OptionsT

_log = get_logger(__name__)

TokenizerType: TypeAlias = Literal[
    "GPT2BPETokenizer", "HuggingFaceTokenizer", "SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer"
]


@dataclass(frozen=True, kw_only=True)
class PreprocessDataOptions(Options):
    """The flags of Megatron's tools/preprocess_data.py."""

    input: tuple[str, ...] = option(REQUIRED, "JSONL files, folders or globs", metavar="PATH")
    output_prefix: str = option(REQUIRED, "writes PREFIX_KEY_document.bin and .idx for each key", metavar="PREFIX")
    json_keys: tuple[str, ...] = option(("text",), "the keys that hold the text", metavar="KEY")
    tokenizer_type: TokenizerType = option(REQUIRED, "GPT2BPETokenizer takes two files, and the others one model")
    tokenizer_model: str | None = option(None, "a Hugging Face name, a folder or a .model file", metavar="NAME")
    vocab_file: str | None = option(None, "GPT-2's vocabulary", metavar="PATH")
    merge_file: str | None = option(None, "GPT-2's merges", metavar="PATH")
    append_eod: bool = option(False, "end each document with the EOS token")
    tokenizer_hf_no_include_special_tokens: bool = option(False, "leave out what the tokenizer adds, such as BOS")
    workers: PositiveInt | None = option(None, "the processes that tokenize, by default one a core", metavar="N")
    partitions: int | None = option(None, "not needed: all workers share every file", metavar="N")
    keep_sequential_samples: bool = option(False, "not needed: documents always keep their order")
    log_interval: int | None = option(None, "not needed: there is a progress bar", metavar="N")
    dataset_impl: Literal["mmap"] | None = option(None, "the only format that is written; older versions ask for it")

    def translate(self) -> list[str]:
        """The same job as a command line of `megatron-ext`."""
        words = ["preprocess", "--input-format=jsonl", f"--output-prefix={self.output_prefix}"]
        words += ["--input", *self.input, "--json-keys", *self.json_keys, *self._tokenizer_flags()]
        if self.workers:
            words.append(f"--workers={self.workers}")
        if self.append_eod:
            words.append("--append-eod")
        if self.tokenizer_hf_no_include_special_tokens:
            words.append("--no-special-tokens")
        return words

    def _tokenizer_flags(self) -> list[str]:
        if self.tokenizer_type == "GPT2BPETokenizer":
            if self.vocab_file and self.merge_file and not self.tokenizer_model:
                return [f"--tokenizer={self.vocab_file}", f"--merge-file={self.merge_file}"]
            needed = "--vocab-file and --merge-file"
        else:
            if self.tokenizer_model and not self.vocab_file and not self.merge_file:
                return [f"--tokenizer={self.tokenizer_model}"]
            needed = "--tokenizer-model"
        raise ConfigError(f"{self.tokenizer_type} takes {needed}, and no other tokenizer file.")


@dataclass(frozen=True, kw_only=True)
class MergeDatasetsOptions(Options):
    """The flags of Megatron's tools/merge_datasets.py."""

    input: str = option(REQUIRED, "a folder of corpora", metavar="FOLDER")
    output_prefix: str = option(REQUIRED, "writes PREFIX.bin and PREFIX.idx", metavar="PREFIX")


def preprocess_data() -> int:
    """Run this process's command line as Megatron's tools/preprocess_data.py would. Returns the exit status."""

    def run() -> int:
        options = _parse(PreprocessDataOptions, "preprocess")
        words = options.translate()
        for each in options.changed().values():
            if each.declared.help.startswith("not needed"):
                _log.log(NOTE, "%s is %s.", each.flag, each.declared.help)
        return main(words)

    return guarded(run)


def merge_datasets() -> int:
    """Run this process's command line as Megatron's tools/merge_datasets.py would. Returns the exit status."""

    def run() -> int:
        options = _parse(MergeDatasetsOptions, "merge")
        return main(["merge", f"--input={options.input}", f"--output-prefix={options.output_prefix}"])

    return guarded(run)


def _parse(kind: type[OptionsT], command: str) -> OptionsT:
    """Megatron's tools have many more flags. One that we lack is refused by name."""
    parser = Parser(kind, description=f"Megatron's flags for `megatron-ext {command}`.")
    _, unknown = parser.parse_known_args(sys.argv[1:])
    if unknown:
        flags = [word.partition("=")[0] for word in unknown if word.startswith("-")] or unknown
        raise ConfigError(f"{parser.prog} does not support {', '.join(flags)}. docs/migration.md lists what it does.")
    return parser.parse(sys.argv[1:])
