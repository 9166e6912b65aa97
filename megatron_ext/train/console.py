"""The Trainer's messages. Every rank runs the same code, and only one should speak."""

from dataclasses import dataclass

from megatron_ext.messages import NOTE, get_logger

log = get_logger(__name__)


@dataclass(frozen=True)
class Console:
    """Silent on every rank but the first. If it is `quiet`, only notes and warnings get through."""

    rank: int
    quiet: bool = False

    def info(self, message: str) -> None:
        if self.rank == 0 and not self.quiet:
            log.info(message)

    def note(self, message: str) -> None:
        if self.rank == 0:
            log.log(NOTE, message)

    def warning(self, message: str) -> None:
        if self.rank == 0:
            log.warning(message)
