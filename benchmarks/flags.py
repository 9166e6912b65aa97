"""How many of the GPT and MoE configurations in Megatron-LM's functional tests pass `plan`, with their paths changed.

python benchmarks/flags.py MEGATRON_LM_CHECKOUT
"""

import argparse
import contextlib
import io
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import yaml

import megatron_ext as mx
from megatron_ext import cli


def configurations(checkout: Path) -> Iterator[dict[str, object]]:
    for family in ("gpt", "moe", "mixtral"):
        for path in sorted((checkout / "tests/functional_tests/test_cases" / family).glob("*/model_config.yaml")):
            if not re.search("inference|grpo|modelopt", path.parent.name):
                yield yaml.safe_load(path.read_text())["MODEL_ARGS"]


def words_of(flags: dict[str, object], corpus: str) -> list[str]:
    words = []
    for flag, value in flags.items():
        text = re.sub(r"\$\{\w+:-(.*?)\}", r"\1", str(value))
        if value is True:
            words.append(flag)
        elif flag == "--data-path":
            words += [flag, corpus]
        elif value is not False:
            words += [flag, *text.strip("[]").split()] if re.fullmatch(r"\[[^]]*\]|[\d ]+", text) else [flag, text]
    return words


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    causes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        with mx.CorpusWriter(f"{scratch}/corpus", eod_token=0) as writer:
            for _ in range(2000):
                writer.add([*range(1, 2000), 0])
        for flags in configurations(parser.parse_args().checkout):
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
                try:
                    status = cli.main(["plan", *words_of(flags, writer.prefix)])
                except SystemExit:
                    status = 2
            cause = re.sub(r"(?s)^usage.*?error: |\n(pretrain cannot|If they).*", "", errors.getvalue().strip())
            causes["passes" if status == 0 else cause.replace("\n", " ")[:200]] += 1
    passed = causes.pop("passes", 0)
    print(f"{passed} of {passed + causes.total()} pass")
    for cause, count in causes.most_common():
        print(f"{count:4} {cause}")


if __name__ == "__main__":
    main()
