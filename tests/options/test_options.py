import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import pytest

from megatron_ext import ConfigError, cli
from megatron_ext.options import (
    Limit,
    Options,
    Parser,
    PositiveInt,
    config_file,
    group,
    option,
    to_words,
)


@dataclass(frozen=True, kw_only=True)
class Inner(Options):
    steps: PositiveInt | None = option(None, "x", one_of="length")
    tokens: str | None = option(None, "x", one_of="length")
    mmap: bool = option(True, "x", flag="--no-mmap")


@dataclass(frozen=True, kw_only=True)
class Example(Options):
    config: str | None = option(None, "x")
    lr: Limit = option(1.0, "x", aliases=("--rate",))
    num_layers: PositiveInt = option(2, "x")
    bf16: bool = option(False, "x")
    positions: Literal["learned", "rope"] = option("learned", "x", shorthands={"--use-rope": "rope"})
    time: str | None = option(None, "x", needs="bf16")
    paths: tuple[str, ...] = option((), "x")
    ramp: tuple[int, int] | None = option(None, "x")
    stage: tuple[tuple[str, ...], ...] = option((), "x")
    inner: Inner = group(Inner, "inner")


def from_file(text, *flags, encoding="utf-8"):
    Path("job.yaml").write_bytes(text.encode(encoding))
    return replace(Parser(Example).parse(["--config", "job.yaml", *flags]), config=None)


CLEAN = "lr: 1e-3\nnum-layers: 4\nbf16: true\ntime: 12:00:00\npaths: [0.5, a b]\nno-mmap: true\npositions: rope\n"
EXPECTED = Example(
    lr=0.001, num_layers=4, bf16=True, time="12:00:00", paths=("0.5", "a b"), positions="rope", inner=Inner(mmap=False)
)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n\r\n"),
        "# A title\n---\n" + CLEAN + "steps: ~\nramp: null\n",
        CLEAN.replace("num-layers", "Num_Layers").replace("lr:", "--rate:").replace("true", "Yes"),
        CLEAN.replace("[0.5, a b]", "0.5 'a b'").replace("positions: rope", "use-rope: true"),
        CLEAN.replace("[0.5, a b]", "\n  - 0.5\n  - a b").replace(": 4", ': "4"').replace("rope", "RoPE"),
        CLEAN + "lr: 0.001\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_write_it(text, encoding):
    assert from_file(text, encoding=encoding) == EXPECTED


def test_flags_win_also_over_an_alternative_and_with_their_default():
    options = from_file(
        "lr: 3\nnum-layers: 4\nsteps: 10\nstage: [a b, [c]]\npaths: [a]", "--lr", "1", "--tokens", "5B", "--paths", "b"
    )
    expected = Example(num_layers=4, paths=("b",), stage=(("a", "b"), ("c",)), inner=Inner(tokens="5B"))
    assert options == expected
    assert options.inner.given == {"tokens"} and "lr" in options.given


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lr: 1\nnum-layer: 4", "line 2: there is no option 'num-layer'. Did you mean num-layers?"),
        ("model:\n  num-layers: 4", "no sections"),
        ("num-layers: 0", "line 1: num-layers must be a whole number of at least 1, not '0'"),
        ("num-layers: 2.5", "whole number"),
        ("num-layers: 1e999999999", "whole number"),
        ("lr: nan", "must be a number above 0"),
        ("lr: 0,001", "must be a number"),
        ("bf16: 2", "true or false"),
        ("bf16:", "bf16 is a switch"),
        ("use-rope:", "use-rope is a switch"),
        ("lr: 1\nsteps:\xa04\nbf16: true", "no-break spaces"),
        ("positions: alibi", "one of learned, rope"),
        ("ramp: [1]", "takes 2 values"),
        ("paths: {a: 1}", "a mapping where"),
        ("lr: [1]", "a list where"),
        ("lr: 1\nrate: 2", "contradicts line 1"),
        ("lr=1", "one setting a line"),
        ("lr: [", "not valid YAML"),
        ("lr: " + "[" * 5000, "not valid YAML"),
        ("lr: !!python/object/apply:os.getpid []", "a list where"),
        ("config: other.yaml", "another configuration file"),
        ("# megatron_ext configuration, format version 2\nlr: 1", "format version 2"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_its_cause(text, cause):
    with pytest.raises(ConfigError) as refusal:
        from_file(text)
    assert cause in str(refusal.value) and "job.yaml" in str(refusal.value)


def test_a_file_may_name_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/some one")
    options = from_file("time: ~/a\npaths: ~/b 1 ~/c d~/e\nstage: [[x, ~/f]]\nbf16: ~")
    paths = ("/home/some one/b", "1", "/home/some one/c", "d~/e")
    assert options == Example(time="/home/some one/a", paths=paths, stage=(("x", "/home/some one/f"),))


def test_infinity_comes_back_from_a_file():
    assert from_file(config_file.as_text(Example(lr=float("inf")))).lr == float("inf")


def test_combinations():
    with pytest.raises(ConfigError, match="--time needs --bf16"):
        Example(time="1").check_combinations()
    with pytest.raises(ConfigError, match="--steps and --tokens cannot both"):
        Example(inner=Inner(steps=1, tokens="1")).check_combinations()


def test_any_options_come_back_from_their_flags_and_from_their_file():
    rng = random.Random(0)
    texts = ["a b", "null", "~", "no", "1e3", "12:00", "it's", '"', "#x", "é\\", "a: b", "[", "$HOME", "x\ny", " ", ""]

    def words():
        return tuple(rng.choices(texts, k=rng.randrange(1, 4)))

    for _ in range(200):
        options = Example(
            lr=10 ** rng.uniform(-20, 20),
            bf16=rng.random() < 0.5,
            time=rng.choice([None, "--x", *texts]),
            paths=rng.choice([(), words()]),
            ramp=rng.choice([None, (rng.randrange(10**15), -1)]),
            stage=tuple(words() for _ in range(rng.randrange(3))),
            inner=Inner(mmap=rng.random() < 0.5),
        )
        assert Parser(Example).parse(to_words(options)) == options
        assert from_file(config_file.as_text(options)) == options


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_flag_has_help(command):
    parser = cli.parser_for(command)
    assert [each.flag for each in parser.options.values() if len(each.declared.help.split()) < 2] == []
    text = Parser(parser.kind, shows_all=True).format_help()
    assert all(each.flag in text for each in parser.options.values())
