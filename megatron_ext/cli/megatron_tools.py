"""The command lines of Megatron's tools/preprocess_data.py and tools/merge_datasets.py, on top of ours."""

import argparse
import sys

from megatron_ext.cli import guarded, main
from megatron_ext.errors import ConfigError

_FROM_ONE_FILE = ("HuggingFaceTokenizer", "SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")
_UNNEEDED = {
    "partitions": "all workers share every file",
    "keep_sequential_samples": "documents always keep their order",
    "log_interval": "there is a progress bar",
}


def _parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args, unknown = parser.parse_known_args()
    if unknown:
        flags = [word.partition("=")[0] for word in unknown if word.startswith("-")] or unknown
        raise ConfigError(f"{parser.prog} does not support {', '.join(flags)}. docs/migration.md lists what it does.")
    return args


def _translate_preprocess() -> list[str]:
    parser = argparse.ArgumentParser(description="Megatron's flags for `megatron-ext preprocess`.", allow_abbrev=False)
    add = parser.add_argument
    add("--input", nargs="+", required=True)
    add("--output-prefix", required=True)
    add("--json-keys", nargs="+", default=["text"])
    add("--tokenizer-type", required=True, choices=("GPT2BPETokenizer", *_FROM_ONE_FILE))
    for name in ("tokenizer-model", "vocab-file", "merge-file", "workers", "partitions", "log-interval"):
        add(f"--{name}")
    for name in ("append-eod", "keep-sequential-samples", "tokenizer-hf-no-include-special-tokens"):
        add(f"--{name}", action="store_true")
    add("--dataset-impl", choices=["mmap"], help="as in older versions")
    args = _parse(parser)
    two_files = args.tokenizer_type == "GPT2BPETokenizer"
    given = [bool(args.vocab_file), bool(args.merge_file), not args.tokenizer_model]
    if given != [two_files] * 3:
        files = "--vocab-file and --merge-file" if two_files else "--tokenizer-model"
        raise ConfigError(f"{args.tokenizer_type} takes {files}, and no other tokenizer file.")
    for name, reason in _UNNEEDED.items():
        if getattr(args, name):
            print(f"--{name.replace('_', '-')} is not needed: {reason}.", file=sys.stderr)
    words = ["preprocess", "--input-format", "jsonl", "--input", *args.input, "--output-prefix", args.output_prefix]
    words += ["--json-keys", *args.json_keys, "--tokenizer", args.vocab_file or args.tokenizer_model]
    words += ["--merge-file", args.merge_file] if two_files else []
    words += ["--workers", args.workers] if args.workers else []
    words += ["--append-eod"] * args.append_eod + ["--no-special-tokens"] * args.tokenizer_hf_no_include_special_tokens
    return words


def preprocess_data() -> int:
    return guarded(lambda: main(_translate_preprocess()))


def merge_datasets() -> int:
    parser = argparse.ArgumentParser(description="Megatron's flags for `megatron-ext merge`.", allow_abbrev=False)
    parser.add_argument("--input", required=True, help="a folder of corpora")
    parser.add_argument("--output-prefix", required=True)

    def run() -> int:
        args = _parse(parser)
        return main(["merge", "--input", args.input, "--output-prefix", args.output_prefix])

    return guarded(run)
