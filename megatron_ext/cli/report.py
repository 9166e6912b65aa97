"""megatron-ext report"""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from megatron_ext.cli.figures import panels
from megatron_ext.errors import ResumeError
from megatron_ext.runfolder import metrics


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--output", help="a .png, .svg or .pdf file (default: RUN/report.png)")


def _series(records: list[dict[str, Any]], key: str) -> tuple[list[int], list[float]]:
    values = [record.get(key) for record in records]
    return [record["step"] for record in records], [float("nan") if value is None else value for value in values]


def run(args: argparse.Namespace) -> None:
    records = metrics.read(args.run)
    if not (steps := [record for record in records if "set" not in record]):
        raise ResumeError(f"{args.run} has no steps yet.")
    output = args.output or str(args.run / "report.png")
    skipped = Counter(record["skipped"] for record in steps if record.get("skipped"))
    with panels(output, ["loss", "gradient norm", "global batch size", "skipped steps"], "step") as (
        loss,
        norm,
        size,
        skips,
    ):
        loss.plot(*_series(steps, "loss"), linewidth=1, label=" train")
        for name in dict.fromkeys(record["set"] for record in records if "set" in record):
            loss.plot(
                *_series([each for each in records if each.get("set") == name], "valid_loss"), "o-", label=f" {name}"
            )
        norm.semilogy(*_series(steps, "grad_norm"), linewidth=1)
        size.step(*_series(steps, "batch_size"), where="post")
        size.set_ylim(bottom=0)
        for row, reason in enumerate(skipped):
            at = [record["step"] for record in steps if record.get("skipped") == reason]
            skips.plot(at, [row] * len(at), "x", color="tab:red")
        skips.set_yticks(range(len(skipped) or 1), list(skipped) or ["none"])
        skips.set_ylim(-1, len(skipped) or 1)
    reasons = "".join(f", {count} {reason}" for reason, count in skipped.items())
    print(f"{len(steps)} steps, {skipped.total()} skipped{reasons}. Wrote {output}")
