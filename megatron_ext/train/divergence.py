"""What a run that has diverged tells its user, and does to its folder, so that there is a way on."""

from megatron_ext.checkpoint.checkpointer import Checkpointer
from megatron_ext.runfolder.health import Health
from megatron_ext.step.policy import TooManySkipsError

_CURE = "a lower learning rate, or with the bad steps listed in skip_steps (--skip-steps)"


def with_way_back(error: TooManySkipsError, checkpointer: Checkpointer | None, health: Health) -> TooManySkipsError:
    """A collective. The policy's own advice holds as long as the loss is at its usual level."""
    if health.loss_is_usual:
        return error
    sentences = [error.finding]
    if checkpointer and not health.loss_is_finite:
        sentences += _set_aside_ruined(checkpointer, health)
    sentences.append(way_back(checkpointer, health))
    return TooManySkipsError(" ".join(sentences))


def _set_aside_ruined(checkpointer: Checkpointer, health: Health) -> list[str]:
    """Weights that give no finite loss are of no use to a resume. Returns a sentence, if there were any."""
    names = [path.name for path in checkpointer.set_aside_after(health.finite_step)]
    if not names:
        return []
    return [f"The checkpoints that give no finite loss are set aside, as {', '.join(names):.300}."]


def way_back(checkpointer: Checkpointer | None, health: Health) -> str:
    """A collective. How to continue from the last healthy checkpoint."""
    if checkpointer is None:
        return f"Begin again with {_CURE}."
    folder = checkpointer.folder
    healthy = checkpointer.world.from_rank_0(lambda: folder.newest_up_to(health.healthy_step))
    if healthy is None:
        return f"No checkpoint is from before the trouble. Begin again in a new directory (--save), with {_CURE}."
    if healthy == checkpointer.world.from_rank_0(lambda: folder.checkpoints()[0]):
        return f"Resume with {_CURE}. The run resumes from {healthy}, the last checkpoint from before the trouble."
    return (
        f"The last checkpoint from before the trouble is {healthy}. Give it as load (--load) with a new directory "
        f"(--save), or go back to its step (--ckpt-step), and continue with {_CURE}."
    )
