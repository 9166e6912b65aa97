"""megatron-ext report"""

from dataclasses import dataclass
from pathlib import Path

from megatron_ext.errors import ResumeError
from megatron_ext.figures.run import RunCurves, draw_run
from megatron_ext.files import local_path
from megatron_ext.options import Options, argument, option


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    run: Path = argument("the run folder", metavar="RUN")
    output: str | None = option(None, "a .png, .svg or .pdf file (default: RUN/report.png)", metavar="FILE")


OPTIONS = ReportOptions


def run(options: ReportOptions) -> None:
    folder = local_path(options.run, "the run folder")
    curves = RunCurves.read(folder)
    if not curves.loss.steps:
        raise ResumeError(f"{options.run} has no steps yet.")
    output = options.output or str(folder / "report.png")
    draw_run(curves, output)
    skipped = sum(map(len, curves.skipped.values()))
    reasons = "".join(f", {len(steps)} {reason}" for reason, steps in curves.skipped.items())
    print(f"{len(curves.loss.steps)} steps, {skipped} skipped{reasons}. Wrote {output}")
