"""From a run folder's records back to its datasets."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import TypeAlias

from megatron_ext.batch import BatchSchedule
from megatron_ext.corpus.reader import Corpus, normal_prefix
from megatron_ext.data.blend import Blend
from megatron_ext.data.description import BlendDescription, DataDescription, GPTDescription, MegatronDescription
from megatron_ext.data.gpt import GPTDataset
from megatron_ext.data.permutation import ORDER_VERSION
from megatron_ext.data.source import Source
from megatron_ext.dryrun.job import EarlierPlan, ModelSizes, PlannedJob
from megatron_ext.errors import ResumeError
from megatron_ext.layout import Layout
from megatron_ext.plan import Plan
from megatron_ext.runfolder import metrics
from megatron_ext.runfolder.differences import data_difference
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.runfolder.manifest import Manifest

Moves: TypeAlias = Sequence[tuple[str, str]]
"""Pairs of the folder that corpora were in, and the one that they are in now."""

_ALL_SAMPLES = 2**63


def job_from_run(folder: RunFolder, moves: Moves) -> PlannedJob:
    """The run as it stands. Data that is no longer what the run read is refused."""
    if folder.is_megatrons() and not folder.history_path.exists():
        raise ResumeError(
            f"the stock script that saved in {folder.path} read its own datasets, of which there is no record. "
            "Leave the folder out, and give that script's data and batch flags with --data-order megatron."
        )
    history = folder.read_history()
    batch = BatchSchedule.from_table(history.batches)

    def plan_of(data: DataDescription, length: str) -> Plan:
        return Plan(_rebuild(data, moves), batch, "1 steps").with_lengths(history.plan.lengths, length)

    plan = plan_of(history.plan.data, history.plan.length)
    earlier_plans = tuple(
        EarlierPlan(batch.steps_in(each.until), cache(partial(plan_of, each.data, f"{each.until} samples")))
        for each in history.earlier_data
    )
    if history.unknown_before:
        earlier_plans = (EarlierPlan(batch.steps_in(history.unknown_before), None), *earlier_plans)
    if folder.is_megatrons():  # its layout and model are in a pickle, which we do not run
        step = folder.megatrons_step()
        return PlannedJob(plan, Layout(), ModelSizes(), step, batch.consumed_after(step), earlier_plans)
    steps_done = max([0, *(row.step for row in metrics.last_steps(folder.path, 1))])
    checkpoints = folder.checkpoints()
    if not checkpoints:
        return PlannedJob(plan, Layout(), steps_done=steps_done, earlier_plans=earlier_plans, folder=folder.path)
    manifest = Manifest.read(checkpoints[0])
    steps_done = max(steps_done, manifest.step)
    model = manifest.model
    sizes = ModelSizes(model.num_layers, model.num_attention_heads, model.num_query_groups, model.num_moe_experts)
    return PlannedJob(
        plan, manifest.layout.to_layout(), sizes, steps_done, manifest.consumed_samples, earlier_plans, folder.path
    )


def _rebuild(description: DataDescription, moves: Moves) -> Source:
    data: Source
    if isinstance(description, MegatronDescription):
        data = _megatron_order(description, moves)
    elif description.order_version != ORDER_VERSION:
        raise ResumeError(f"the run has sample order version {description.order_version}. Upgrade megatron_ext.")
    elif isinstance(description, BlendDescription):
        data = _blend(description, moves)
    else:
        data = _dataset(description, moves)
    if difference := data_difference(description, data.description, _ALL_SAMPLES):
        raise ResumeError(f"the run's data is no longer what it was: {difference}.")
    return data


def _dataset(description: GPTDescription, moves: Moves) -> GPTDataset:
    corpus = Corpus(_path_now(description.corpus.path, moves)).select(*description.corpus.documents)
    return GPTDataset.described(description, corpus, description.seq_length)


def _blend(description: BlendDescription, moves: Moves) -> Blend:
    sources = {str(each.name): _dataset(each, moves) for each in description.sources}
    stages = {f"{start} samples": dict(zip(sources, weights, strict=True)) for start, weights in description.stages}
    return Blend(sources, stages)


def _megatron_order(description: MegatronDescription, moves: Moves) -> Source:
    from megatron_ext.mcore.data.order import MegatronOrder

    return MegatronOrder(
        [_path_now(corpus.path, moves) for corpus in description.corpora],
        description.weights,
        seq_length=description.seq_length,
        samples=description.samples,
        split=description.build.split,
        seed=description.seed,
        cache=description.build.cache,
        mode=description.build.mode,
        **asdict(description.masks),
    )


def _path_now(path: str, moves: Moves) -> str:
    for old, new in moves:
        old_folder = Path(normal_prefix(old))
        if Path(path).is_relative_to(old_folder):
            return normal_prefix(os.path.join(new, Path(path).relative_to(old_folder)))
    return path
