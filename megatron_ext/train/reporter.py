"""What a run tells: the progress line, metrics.jsonl and TensorBoard."""

import math
import sys
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from megatron_ext.errors import ConfigError
from megatron_ext.runfolder.metrics import MetricsLog
from megatron_ext.step.policy import Update


@dataclass(frozen=True)
class Evaluation:
    loss: float
    tokens: int
    metrics: dict[str, float]

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 700 else math.exp(self.loss)


@dataclass(frozen=True)
class StepResult:
    """With several optimizers, `lr` is the first one's, `grad_norm` that of all, and `updates` has each."""

    step: int
    consumed_samples: int
    batch_size: int
    loss: float
    grad_norm: float
    lr: float
    skipped: str | None
    tokens_per_second: float
    data_wait_seconds: float
    updates: dict[str, Update]
    metrics: dict[str, float]
    evaluations: dict[str, Evaluation] = field(default_factory=dict)


class Reporter:
    """Silent on every rank but the first."""

    def __init__(self, active: bool, log_interval: int) -> None:
        self.active, self.log_interval = active, log_interval
        self._log: MetricsLog | None = None
        self._board: Any = None

    def say(self, message: str) -> None:
        if self.active and self.log_interval:
            print(message, flush=True)

    def warn(self, message: str) -> None:
        if self.active:
            print(f"Warning: {message}", file=sys.stderr, flush=True)

    def open(self, folder: Path | None, tensorboard: Path | None, step: int) -> None:
        if self.active and tensorboard:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                raise ConfigError("logging to TensorBoard needs that package: pip install tensorboard") from None
            self._board = SummaryWriter(str(tensorboard), purge_step=step + 1)
        if self.active and folder:
            self._log = MetricsLog(folder, step)

    def step(self, result: StepResult, steps: int, tokens_left: int, first: bool) -> None:
        if not self.active:
            return
        record = {key: value for key, value in vars(result).items() if key not in ("updates", "metrics", "evaluations")}
        if len(result.updates) > 1:
            record["optimizers"] = {
                name: {"grad_norm": u.grad_norm, "skipped": u.skipped} for name, u in result.updates.items()
            }
        self._write({**record, "metrics": result.metrics} if result.metrics else record)
        if self._board:
            norms = {f"grad_norm/{name}": each["grad_norm"] for name, each in record.get("optimizers", {}).items()}
            self._plot(result.step, {**record, "skipped": int(bool(result.skipped)), **norms, **result.metrics})
        if self.log_interval and (
            first or result.skipped or result.step % self.log_interval == 0 or result.step == steps
        ):
            self.say(
                f"step {result.step}/{steps} | samples {result.consumed_samples} | batch {result.batch_size} | "
                f"loss {result.loss:.4f} | grad norm {result.grad_norm:.3f} | lr {result.lr:.2e} | "
                f"{result.tokens_per_second:,.0f} tokens/s | data wait {result.data_wait_seconds * 1000:.0f} ms | "
                + (
                    f"skipped: {result.skipped}"
                    if result.skipped
                    else f"{timedelta(seconds=tokens_left // result.tokens_per_second)} left"
                )
            )

    def evaluation(self, step: int, name: str, result: Evaluation) -> None:
        record = {"valid_loss": result.loss, "valid_tokens": result.tokens, "perplexity": result.perplexity}
        self._write({"step": step, "set": name, **record, **({"metrics": result.metrics} if result.metrics else {})})
        if self._board:
            self._plot(step, {f"{key}/{name}": value for key, value in {**record, **result.metrics}.items()})
        self.say(
            f"step {step} | {name}: loss {result.loss:.4f} | "
            f"perplexity {result.perplexity:.2f} | {result.tokens} tokens"
        )

    def _write(self, record: dict[str, Any]) -> None:
        if self._log:
            self._log.write(record)

    def _plot(self, step: int, values: dict[str, Any]) -> None:
        for key, value in values.items():
            if key != "step" and isinstance(value, int | float):
                self._board.add_scalar(key, value, step)

    def sync(self) -> None:
        if self._log:
            self._log.sync()
        if self._board:
            self._board.flush()

    def close(self) -> None:
        for sink in filter(None, (self._log, self._board)):
            sink.close()
        self._log = self._board = None
