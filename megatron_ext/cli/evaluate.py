"""megatron-ext evaluate. `train.evaluate_job` does the work."""

import json
import math
import os

from megatron_ext import installs
from megatron_ext.job.evaluation_options import EvaluateOptions
from megatron_ext.signals import FINISHED

OPTIONS = EvaluateOptions


def run(options: EvaluateOptions) -> int:
    options.check()
    _choose_device()
    from megatron_ext.train.evaluate_job import evaluate_job

    rank, result = evaluate_job(options)
    if rank:
        return FINISHED
    if options.json:
        numbers = {"loss": result.loss, "perplexity": result.perplexity, "tokens": result.tokens}
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in numbers.items()}))
    else:
        print(f"loss {result.loss:.6f} | perplexity {result.perplexity:.4f} | {result.tokens:,} tokens")
    return FINISHED


def _choose_device() -> None:
    """Before Megatron is imported. Under a launcher, that has chosen; on its own, the command takes what there is."""
    import torch  # --help does without

    if "WORLD_SIZE" not in os.environ and not torch.cuda.is_available():
        os.environ[installs.CPU_VARIABLE] = "1"
