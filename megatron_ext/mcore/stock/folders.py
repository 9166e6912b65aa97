"""A stock script's --load and --save. Where Megatron finds no checkpoint of its own, it begins from random weights."""

import os
from argparse import Namespace

from megatron_ext.errors import ResumeError
from megatron_ext.runfolder.folder import RunFolder


def check(args: Namespace) -> None:
    """Refuse a Trainer's folder, and a --load without weights. Call it before Megatron looks at the flags."""
    for name in ("load", "pretrained_checkpoint", "save"):
        path = getattr(args, name, None)
        if not _is_local(path):
            continue
        folder = RunFolder(str(path))
        if _is_a_trainers(folder):
            raise ResumeError(
                f"--{name.replace('_', '-')} {path} holds a Trainer's checkpoints, which Megatron's own loop cannot "
                "load. Continue with the Trainer or `pretrain`, or give this script another folder."
            )
        if str(path).startswith("~"):  # which Megatron would take literally
            setattr(args, name, str(folder.path))
    if _is_local(args.load) and not RunFolder(args.load).is_megatrons():
        _check_start_without_checkpoint(args)


def _is_local(path: str | None) -> bool:
    return bool(path) and "://" not in str(path)


def _check_start_without_checkpoint(args: Namespace) -> None:
    if getattr(args, "pretrained_checkpoint", None) or getattr(args, "non_persistent_ckpt_type", None):
        return  # Megatron looks there too
    if args.finetune:
        raise ResumeError(f"--finetune needs weights, and --load {args.load} has no checkpoint of Megatron's.")
    is_first_job = args.save and os.path.realpath(args.save) == os.path.realpath(args.load)
    if not is_first_job:
        raise ResumeError(
            f"--load {args.load} has no checkpoint of Megatron's, so the run would begin from random weights. Mend "
            "the path; or, for a new run, leave --load out or give it the folder of --save."
        )


def _is_a_trainers(folder: RunFolder) -> bool:
    """Whether it is a Trainer's run folder, the folder of its checkpoints, or one of those."""
    if folder.is_megatrons():
        return False
    holds_steps = any(RunFolder(path).is_one_checkpoint() for path in folder.path.glob("step_*"))
    return holds_steps or folder.is_one_checkpoint() or bool(folder.checkpoints())
