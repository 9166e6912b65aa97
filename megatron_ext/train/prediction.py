"""A real run's rehearsal of itself, whose peak of memory it logs beside the measured one."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from megatron_ext.job.options import PretrainOptions
from megatron_ext.mcore.runtime import backend
from megatron_ext.messages import get_logger
from megatron_ext.options import config_file
from megatron_ext.options.parser import CONFIG
from megatron_ext.train.callbacks import Callback, Run
from megatron_ext.train.results import StepResult
from megatron_ext.units import GIB

_STEPS_TO_THE_PEAK = 2  # the first creates the optimizer's state

log = get_logger(__name__)


class PeakPrediction(Callback):
    """`rehearse` runs beside the first steps, in a process that sees no GPU. No step waits for it."""

    def __init__(self, options: PretrainOptions) -> None:
        if not backend.has_transformer_engine():  # a rehearsal would take "auto" to mean it
            options = replace(options, translated=replace(options.translated, backend="local"))
        self._options = options
        self._folder = tempfile.TemporaryDirectory(prefix="megatron-ext-")
        self._process: subprocess.Popen[bytes] | None = None
        self._steps = 0

    def on_start(self, trainer: Run) -> None:
        config = Path(self._folder.name, "config.yaml")
        config.write_text(config_file.as_text(self._options, leave_out=[CONFIG]), encoding="utf-8")
        sizes = ["--nodes", str(trainer.world.size), "--gpus-per-node", "1", "--gpu", "1000TB"]  # for no advice
        with open(config.with_name("out"), "wb") as out, open(config.with_name("errors"), "wb") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "megatron_ext", "rehearse", "--json", *sizes, "--config", config],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=errors,
            )

    def after_step(self, trainer: Run, result: StepResult) -> None:
        self._steps += 1
        if self._process is None or self._steps < _STEPS_TO_THE_PEAK or self._process.poll() is None:
            return
        has_failed = self._process.returncode
        self._process = None
        if has_failed:
            errors = Path(self._folder.name, "errors").read_text(errors="replace").strip()
            log.info(f"The peak of memory could not be predicted: {errors.rpartition(chr(10))[2]}")
            return
        report = json.loads(Path(self._folder.name, "out").read_bytes())
        predicted = max(stage["peak_bytes"] for stage in report["stages"])
        kind = "resident on a CPU rank" if trainer.world.device.type == "cpu" else "allocated"
        log.info(
            f"Peak memory: {predicted / GIB:.3f} GiB predicted for a GPU, and "
            f"{(result.peak_memory_bytes or 0) / GIB:.3f} GiB {kind} up to step {result.step}"
        )

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
        self._folder.cleanup()
