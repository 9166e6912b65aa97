"""The `Plan` that the flags of `pretrain` describe."""

import argparse
from dataclasses import fields
from functools import partial
from typing import Any

from megatron_ext.batch import BatchSchedule
from megatron_ext.cli.recipe_flags import at_most_one, require
from megatron_ext.data.gpt import GPTDataset
from megatron_ext.data.lists import PARTS, DataLists, DataPaths, Listing
from megatron_ext.data.source import Source
from megatron_ext.errors import ConfigError, whole
from megatron_ext.plan import Plan
from megatron_ext.units import Duration

_LENGTHS = {"train_iters": "steps", "train_samples": "samples", "train_tokens": "tokens", "train_epochs": "epochs"}
_MASKS = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "eod_token")


def batch_from(args: argparse.Namespace, data_parallel_size: int | None) -> BatchSchedule:
    if args.step_batch_size_schedule:
        for name in ("rampup_batch_size", "global_batch_size"):
            at_most_one(args, "step_batch_size_schedule", name)
        return BatchSchedule.stages(args.step_batch_size_schedule).resolve(args.seq_length)
    if args.global_batch_size is None and data_parallel_size and not args.rampup_batch_size:
        return BatchSchedule.constant(args.micro_batch_size * data_parallel_size)
    require(args, "global_batch_size")
    return BatchSchedule.from_flags(args.global_batch_size, args.rampup_batch_size)


def _stage_start(at: str, batch: BatchSchedule) -> str:
    """A blend knows no steps, but the recipe does."""
    start = Duration.parse(at, "--data-stage", ("steps", "samples", "tokens"))
    return f"{batch.consumed_after(int(start.amount))} samples" if start.unit == "steps" else at


def plan_from(args: argparse.Namespace, data_parallel_size: int | None) -> Plan:
    require(args, "seq_length")
    whole("--seq-length", args.seq_length)
    if not (name := at_most_one(args, *_LENGTHS)):
        raise ConfigError("give the run's length: --train-iters, --train-samples, --train-tokens or --train-epochs.")
    batch, length = batch_from(args, data_parallel_size), f"{getattr(args, name)} {_LENGTHS[name]}"
    lists, masks = (
        DataLists.from_paths(DataPaths(**{each.name: getattr(args, each.name) for each in fields(DataPaths)})),
        {option: getattr(args, option) for option in _MASKS},
    )
    make = partial(GPTDataset, seq_length=args.seq_length, seed=args.seed, shuffle=args.shuffle, **masks)
    stages = [(_stage_start(at, batch), Listing.parse(words)) for at, *words in args.data_stage]
    if args.data_weights and all(each.weights for each in (*lists.listings.values(), *dict(stages).values())):
        raise ConfigError("--data-weights is a rule for lists without weights, and these have weights.")
    rule = args.data_weights or "tokens"
    if (train := lists.blend("train", make, rule, stages)) is None:
        raise ConfigError(f"the split {args.split!r} gives training no share.")
    valid, test = (
        lists.blend(part, make, rule) if args.eval_iters or args.full_validation else None for part in PARTS[1:]
    )
    if valid is None and (args.full_validation or (args.eval_interval and args.eval_iters)):
        raise ConfigError(
            "evaluation is asked for, and there is no validation data. Give --split or --valid-data-path."
        )
    sets: Any = valid.sources if valid and args.multiple_validation_sets else valid
    plan = Plan(train, batch, length, valid=sets, test=test)
    if args.data_order == "instant":
        if args.data_cache_path:
            raise ConfigError("--data-cache-path is for --data-order megatron; our own order writes no cache.")
        return plan
    return Plan(_megatron_order(args, lists, plan, masks), batch, f"{plan.samples} samples", valid=sets, test=test)


def _megatron_order(args: argparse.Namespace, lists: DataLists, plan: Plan, masks: dict[str, Any]) -> Source:
    from megatron_ext.mcore.data.order import MegatronOrder

    if args.data_stage or args.data_weights or args.shuffle != "documents":
        raise ConfigError("Megatron's order has no --data-stage, --data-weights or --shuffle.")
    listing = lists.listings["train"]
    # Megatron's order depends on the number of samples that its script asks for.
    samples = args.train_samples or (args.train_iters or 0) * plan.batch.final_size or plan.samples
    return MegatronOrder(
        listing.prefixes,
        listing.weights,
        seq_length=args.seq_length,
        samples=max(samples, plan.samples),
        split=lists.split,
        seed=args.seed,
        cache=args.data_cache_path,
        mode=lists.mode,
        **masks,
    )
