"""megatron-ext demo: the main job, small enough for a laptop, on text that comes with Python."""

import argparse
import ast
import json
import sysconfig
from pathlib import Path

from megatron_ext.cli import main
from megatron_ext.files import StrPath
from megatron_ext.preprocess.build import build_corpus
from megatron_ext.runfolder import metrics
from megatron_ext.runfolder.folder import RunFolder

_RECIPE = """--split 97,3,0 --seq-length 64 --num-layers 2 --hidden-size 96 --num-attention-heads 4
    --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0
    --micro-batch-size 4 --global-batch-size 32 --rampup-batch-size 8 8 960 --train-iters 120
    --lr 2e-3 --min-lr 4e-4 --lr-decay-style cosine --lr-warmup-samples 160 --use-distributed-optimizer
    --eval-interval 50 --eval-iters 4 --multiple-validation-sets"""
_FIRST_LEG = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --exit-interval 50"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dir", default="runs/demo", type=Path, help="default: runs/demo")


def make_corpora(folder: StrPath) -> dict[str, str]:
    """Preprocess the standard library's docstrings ("prose") and source ("code"), and return the two prefixes."""
    texts: dict[str, list[str]] = {"prose": [], "code": []}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = path.read_text(encoding="utf-8", errors="replace")
        lines = source.splitlines(keepends=True)
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                texts["code"].append("".join(lines[node.lineno - 1 : node.end_lineno]))
                members = [each for each in (node, *node.body) if isinstance(each, ast.FunctionDef | ast.ClassDef)]
                texts["prose"] += filter(None, map(ast.get_docstring, members))
    Path(folder).mkdir(parents=True, exist_ok=True)
    prefixes = {}
    for name, documents in texts.items():
        file = Path(folder, f"{name}.jsonl")
        file.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
        (summary,) = build_corpus(file, Path(folder, name), tokenizer="bytes", append_eod=True)
        print(f"{name}: {summary.documents:,} documents, {summary.tokens:,} tokens", flush=True)
        prefixes[name] = summary.prefix
    return prefixes


def run(args: argparse.Namespace) -> int:
    print("== Preprocessing two corpora from Python's standard library", flush=True)
    corpora = make_corpora(args.dir / "data")
    recipe = [
        "pretrain",
        "--data-path",
        "6",
        corpora["prose"],
        "4",
        corpora["code"],
        "--save",
        str(args.dir),
        *_RECIPE.split(),
    ]
    launch = ["launch", "--cpu", "--log-dir", str(args.dir / "logs"), "--nproc"]
    if not RunFolder(args.dir).checkpoints():
        print("\n== Training on TP=2 x PP=2, and stopping in the middle of the batch ramp", flush=True)
        if status := main([*launch, "4", *recipe, *_FIRST_LEG.split()]):
            return status
    print("\n== Resuming on DP=2", flush=True)
    if status := main([*launch, "2", *recipe]):
        return status
    losses = [record["loss"] for record in metrics.read(args.dir) if "loss" in record]
    print(f"\nThe loss fell from {losses[0]:.2f} to {losses[-1]:.2f}. Every step is in {args.dir / metrics.NAME}.")
    return 0
