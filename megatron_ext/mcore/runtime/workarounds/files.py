"""Faults in writing checkpoints and in building the dataset helper."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

from megatron.core.datasets import utils as dataset_utils
from megatron.core.dist_checkpointing.mapping import ShardedStateDict

from megatron_ext.mcore.runtime.workarounds.registry import up_to, wrap


@up_to(0, 20, 0)
def checkpoint_writer_processes() -> None:
    """A plain save spawns a helper, which runs the user's script again, and hangs if a writer process is killed."""
    from megatron.core.dist_checkpointing.strategies import torch as strategies
    from torch.distributed import checkpoint

    def save_in_this_process(
        self: strategies.TorchDistSaveShardedStrategy, sharded_state_dict: ShardedStateDict, checkpoint_dir: Path
    ) -> None:
        main_only = self.keep_only_main_replica
        by_key, *_ = strategies._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, main_only)
        planner = strategies.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        writer = checkpoint.FileSystemWriter(checkpoint_dir)  # one thread: an error on a second would be lost
        checkpoint.save(strategies.mcore_to_pyt_state_dict(by_key, False), storage_writer=writer, planner=planner)

    strategies.TorchDistSaveShardedStrategy.save = save_in_this_process


@up_to(0, 21)
def helper_without_makefile() -> None:
    """Start-up runs make for the dataset helper, although the wheel has it built and has no Makefile."""

    @wrap(dataset_utils, "compile_helpers")
    def compile_if_missing(original: Callable[[], None]) -> None:
        if importlib.util.find_spec("megatron.core.datasets.helpers_cpp") is None:
            original()
