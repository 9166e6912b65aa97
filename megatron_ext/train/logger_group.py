"""`LoggerGroup`: all of a run's loggers, kept from ending the run before it has been saved."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from megatron_ext.train.loggers import Logger
from megatron_ext.train.results import Evaluation, StepResult


class LoggerGroup(Logger):
    """Passes each call on. A logger's error is held back until `raise_failure`.

    Loggers run on rank 0 alone, and a save needs all ranks. So the error waits for a moment at which all hear of it.
    """

    def __init__(self, loggers: Sequence[Logger] = ()) -> None:
        self._loggers = loggers
        self._failure: Exception | None = None

    def raise_failure(self) -> None:
        """Raise the first error that has been held back, if there is one."""
        failure = self._failure
        self._failure = None
        if failure is not None:
            raise failure

    def use_folder(self, folder: Path) -> None:
        self._tell_each(lambda logger: logger.use_folder(folder))

    def start(self, step: int) -> None:
        self._tell_each(lambda logger: logger.start(step))

    def log_step(self, result: StepResult) -> None:
        self._tell_each(lambda logger: logger.log_step(result))

    def log_evaluation(self, step: int, name: str, evaluation: Evaluation) -> None:
        self._tell_each(lambda logger: logger.log_evaluation(step, name, evaluation))

    def log_values(self, step: int, values: Mapping[str, float]) -> None:
        self._tell_each(lambda logger: logger.log_values(step, values))

    def log_failure(self, error: Exception) -> None:
        self._tell_each(lambda logger: logger.log_failure(error))

    def flush(self) -> None:
        self._tell_each(lambda logger: logger.flush())

    def close(self) -> None:
        self._tell_each(lambda logger: logger.close())
        self._loggers = ()

    def _tell_each(self, call: Callable[[Logger], None]) -> None:
        for logger in self._loggers:
            try:
                call(logger)
            except Exception as error:
                self._failure = self._failure or error
