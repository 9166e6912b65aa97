"""megatron-ext demo: the main job, small enough for a laptop, on text that comes with Python."""

import ast
import json
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.cli import main
from megatron_ext.files import StrPath, write_atomically
from megatron_ext.options import Options, option
from megatron_ext.preprocess.build import build_corpus
from megatron_ext.runfolder import metrics
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.signals import FINISHED

_RECIPE = """
    --split 97,3,0 --seq-length 64 --num-layers 2 --hidden-size 96 --num-attention-heads 4
    --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0
    --micro-batch-size 4 --global-batch-size 32 --rampup-batch-size 8 8 960 --train-iters 120
    --lr 2e-3 --min-lr 4e-4 --lr-decay-style cosine --lr-warmup-samples 160 --use-distributed-optimizer
    --eval-interval 50 --eval-iters 4 --multiple-validation-sets
"""
_FIRST_JOB = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --exit-interval 50"


@dataclass(frozen=True, kw_only=True)
class DemoOptions(Options):
    dir: Path = option(Path("runs/demo"), "the folder for the demo's data, logs and checkpoints")


OPTIONS = DemoOptions


def make_corpora(folder: StrPath) -> dict[str, str]:
    """Preprocess two small corpora from Python's standard library, with a token for each byte.

    Args:
        folder: Where the text and the corpora are written.

    Returns:
        The prefixes of "prose", its docstrings, and of "code", its functions and classes.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    prefixes = {}
    for name, documents in _standard_library().items():
        file = Path(folder, f"{name}.jsonl")
        if not file.exists():  # a resume needs the corpus that the run began with
            write_atomically(file, "".join(json.dumps({"text": text}) + "\n" for text in documents))
        (summary,) = build_corpus(file, Path(folder, name), tokenizer="bytes", append_eod=True)
        print(f"{name}: {summary.documents:,} documents, {summary.tokens:,} tokens", flush=True)
        prefixes[name] = summary.prefix
    return prefixes


def _standard_library() -> dict[str, list[str]]:
    prose = []
    code = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = path.read_text(encoding="utf-8", errors="replace")
        lines = source.splitlines(keepends=True)
        for definition in _definitions(ast.parse(source).body):
            code.append("".join(lines[definition.lineno - 1 : definition.end_lineno]))
            for each in (definition, *_definitions(definition.body)):
                if docstring := ast.get_docstring(each):
                    prose.append(docstring)
    return {"prose": prose, "code": code}


def _definitions(statements: list[ast.stmt]) -> list[ast.FunctionDef | ast.ClassDef]:
    return [each for each in statements if isinstance(each, ast.FunctionDef | ast.ClassDef)]


def run(options: DemoOptions) -> int:
    folder = options.dir
    print("== Preprocessing two corpora from Python's standard library", flush=True)
    corpora = make_corpora(folder / "data")

    def train(ranks: int, further_flags: str = "") -> int:
        launch = ["launch", "--cpu", "--log-dir", str(folder / "logs"), "--nproc", str(ranks)]
        paths = ["--data-path", "6", corpora["prose"], "4", corpora["code"], "--save", str(folder)]
        return main([*launch, "pretrain", *paths, *_RECIPE.split(), *further_flags.split()])

    if not RunFolder(folder).checkpoints():
        print("\n== Training on TP=2 x PP=2, and stopping in the middle of the batch ramp", flush=True)
        if status := train(4, _FIRST_JOB):
            return status
    print("\n== Resuming on DP=2", flush=True)
    if status := train(2):
        return status
    losses = [row.loss for row in metrics.read(folder) if isinstance(row, metrics.StepRow)]
    print(f"\nThe loss fell from {losses[0]:.2f} to {losses[-1]:.2f}. Every step is in {folder / metrics.NAME}.")
    return FINISHED
