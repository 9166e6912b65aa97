"""megatron-ext pretrain: the built-in GPT recipe. `megatron_ext.recipe` has its options and does the work."""

from megatron_ext import signals
from megatron_ext.recipe.options import PretrainOptions
from megatron_ext.recipe.settings import check

__all__ = ["OPTIONS", "check", "run"]

OPTIONS = PretrainOptions


def run(options: PretrainOptions) -> int:
    from megatron_ext.recipe.job import train  # it imports torch, which --help and the launcher do without

    train(options)
    return signals.state.status or signals.FINISHED
