"""megatron-ext plan: a dry run."""

import argparse
import itertools
import json
from typing import Any

import numpy as np

from megatron_ext.cli import plan_sources
from megatron_ext.cli.figures import panels
from megatron_ext.cli.plan_sources import Found
from megatron_ext.data.blend import Blend
from megatron_ext.errors import ConfigError, whole
from megatron_ext.plan import Plan
from megatron_ext.signals import REFUSED
from megatron_ext.units import abbreviate

_HEAVY_EPOCHS = 4


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--nodes", "--nnodes", type=int, help="check the layout on this many nodes")
    add("--nproc", "--gpus-per-node", type=int, help="ranks on each node (default: 8)")
    add("--json", action="store_true", help="print one JSON object")
    add("--plot", nargs="?", const="plan.png", metavar="FILE", help="draw batch size and mixture (default: plan.png)")
    plan_sources.configure(parser)


def _misfit(found: Found, ranks: int, decrease: bool) -> str | None:
    layout, plan = found.layout, found.plan
    try:
        size = layout.data_parallel_size(ranks)
        layout.check_batch(layout.running_batch(plan.batch, size, decrease), size, found.consumed)
        layout.check_seq_length(plan.seq_length)
        layout.check_model(*found.model)
    except ConfigError as error:
        return str(error)
    return None


def _summary(found: Found, args: argparse.Namespace, ranks: int | None, nproc: int) -> dict[str, Any]:
    plan, layout, decrease = found.plan, found.layout, args.decrease_batch_size_if_needed
    most = (
        plan.batch.size_at(found.consumed) // layout.micro_batch_size * layout.tensor * layout.pipeline * layout.context
    )
    misfit = _misfit(found, ranks, decrease) if ranks else None
    if ranks and decrease and not misfit:
        batch = layout.running_batch(plan.batch, layout.data_parallel_size(ranks), True)
        plan = plan.with_batch(batch.after(plan.batch, found.consumed))
    stages, step = [], 1
    for consumed, size, steps in plan.batch.stages_from(0, plan.samples):
        stages.append({"first_step": step, "steps": steps, "batch_size": size, "consumed_samples": consumed})
        step += steps or 0
    sources: list[dict[str, Any]] = []
    corpora = plan.data.corpora()
    for name, samples in plan.data.counts(plan.samples).items():
        epochs = samples / max(1, (corpora[name].num_tokens - 1) // plan.seq_length)
        sources.append(
            {"name": name, "tokens": samples * plan.seq_length, "share": samples / plan.samples, "epochs": epochs}
        )
    return {
        "steps": plan.steps,
        "samples": plan.samples,
        "tokens": plan.tokens,
        "seq_length": plan.seq_length,
        "steps_done": found.steps_done,
        "batch_stages": stages,
        "sources": sources,
        "warnings": [
            f"{s['name']} is repeated for {s['epochs']:.1f} epochs" for s in sources if s["epochs"] > _HEAVY_EPOCHS
        ],
        "ranks": ranks,
        "fits": None if ranks is None else misfit is None,
        "reason": misfit,
        "ranks_per_node": nproc,
        "node_counts": [nodes for nodes in range(1, most // nproc + 1) if not _misfit(found, nodes * nproc, decrease)],
    }


def _print(summary: dict[str, Any], found: Found) -> None:
    print("{steps:,} steps, {samples:,} samples of {seq_length} tokens, {tokens:,} tokens".format(**summary))
    if found.steps_done is not None:
        print(f"{found.steps_done:,} steps are done")
    print(f"\n{'from step':>10} {'steps':>10} {'batch':>7}")
    for stage in summary["batch_stages"]:
        print("{first_step:>10,} {steps:>10,} {batch_size:>7}".format(**stage))
    print(f"\n{'share':>7} {'tokens':>8} {'epochs':>8}  source")
    for source in summary["sources"]:
        print(f"{source['share']:>7.2%} {abbreviate(source['tokens']):>8} {source['epochs']:>8.2f}  {source['name']}")
    for warning in summary["warnings"]:
        print(f"Warning: {warning}")
    print(f"\n{found.layout}")
    if summary["ranks"]:
        print(
            f"It fits {summary['ranks']} ranks."
            if summary["fits"]
            else "It does not fit {ranks} ranks: {reason}".format(**summary)
        )
    counts = ", ".join(map(str, summary["node_counts"])) or "none"
    print(f"Node counts that fit, with {summary['ranks_per_node']} ranks each: {counts}")


def _plot(plan: Plan, path: str) -> None:
    changes = [at for at, _ in plan.data.stages if at < plan.samples] if isinstance(plan.data, Blend) else [0]
    edges = [*changes, plan.samples]
    counts = np.array([list(plan.data.counts(at).values()) for at in edges])
    shares, names = np.diff(counts, axis=0) / np.diff(edges)[:, None], list(plan.data.corpora())
    largest = np.argsort(-counts[-1], kind="stable")
    bands = {names[n]: shares[:, n] for n in largest[:9]}
    if len(names) > 9:
        bands[f"{len(names) - 9} others"] = shares[:, largest[9:]].sum(1)
    with panels(path, ["global batch size", "share of the mixture"], "tokens") as (sizes, mixture):
        stretches = list(plan.batch.stages_from(0, plan.samples))
        starts = [*(each.consumed * plan.seq_length for each in stretches), plan.tokens]
        sizes.stairs([each.size for each in stretches], starts, baseline=None, linewidth=2)
        sizes.set_ylim(bottom=0)
        tops = itertools.pairwise(np.cumsum([np.zeros(len(changes)), *bands.values()], axis=0))
        for name, (bottom, top) in zip(bands, tops, strict=True):
            mixture.stairs(top, np.array(edges) * plan.seq_length, baseline=bottom, fill=True, label=f" {name}")
        mixture.xaxis.set_major_formatter(lambda tokens, _: abbreviate(tokens))


def run(args: argparse.Namespace) -> int:
    nproc = 8 if args.nproc is None else whole("--nproc", args.nproc)
    ranks = (
        None
        if args.nodes is None and args.nproc is None
        else whole("--nodes", 1 if args.nodes is None else args.nodes) * nproc
    )
    found = plan_sources.find(args, ranks)
    summary = _summary(found, args, ranks, nproc)
    if args.plot:
        _plot(found.plan, args.plot)
    if args.json:
        print(json.dumps(summary))
    else:
        _print(summary, found)
    return REFUSED if summary["reason"] else 0
