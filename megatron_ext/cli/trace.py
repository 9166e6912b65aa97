"""megatron-ext trace"""

import json
import math
import re
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import NamedTuple

from megatron_ext.cli.decoding import DecodingOptions, OutputOptions, decode, printable
from megatron_ext.corpus.reader import Corpus
from megatron_ext.data.source import Span
from megatron_ext.dryrun.job import PlannedJob
from megatron_ext.dryrun.target import TargetOptions, find_job
from megatron_ext.dryrun.trace import plan_at, trace_document, worst_samples
from megatron_ext.errors import ConfigError
from megatron_ext.options import NonNegativeInt, Options, group, option


@dataclass(frozen=True, kw_only=True)
class TraceOptions(Options):
    step: str | None = option(
        None, "show the documents in the samples of these steps; those of a spike come first", metavar="N[-M]"
    )
    document: NonNegativeInt | None = option(None, "show the steps that hold this document, by its number in the files")
    source: str | None = option(None, "with --document: its source, if there are several")
    decode: bool = option(False, "with --step: show the text")
    output: OutputOptions = group(OutputOptions, "output")
    job: TargetOptions = group(TargetOptions, "which job")


OPTIONS = TraceOptions

_MOST_STEPS = 10_000


def run(options: TraceOptions) -> None:
    if (options.step is None) == (options.document is None):
        raise ConfigError("give one of --step and --document.")
    if (options.decode and options.step is None) or (options.source and options.document is None):
        raise ConfigError("--decode goes with --step, and --source with --document.")
    steps = None if options.step is None else _steps_in(options.step)
    job = find_job(_without_lone_merges(options.job))
    if steps:
        _print_steps(job, steps, options)
    elif options.document is not None:
        _print_document(job, options.document, options)


def _without_lone_merges(target: TargetOptions) -> TargetOptions:
    """Without --vocab-file, --merge-file is for decoding, and says nothing of the job."""
    flags = target.recipe.tokenizer
    if flags.vocab_file:
        return target
    return replace(target, recipe=replace(target.recipe, tokenizer=replace(flags, merge_file=None)))


def _decoding(options: TraceOptions) -> DecodingOptions:
    flags = options.job.recipe.tokenizer
    if options.output.tokenizer and flags.vocab_file:  # the merges belong to that
        return DecodingOptions(tokenizer=options.output.tokenizer)
    return DecodingOptions(tokenizer=options.output.tokenizer or flags.vocab_file, merge_file=flags.merge_file)


def _steps_in(text: str) -> range:
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", text)
    steps = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not steps or not steps.start or len(steps) > _MOST_STEPS:
        raise ConfigError(f"--step is a step of at least 1, or up to {_MOST_STEPS} as in 100-120; got {text!r}.")
    return steps


class _Sample(NamedTuple):
    step: int
    position: int
    spans: list[Span]
    loss: float | None  # only in a spike


def _print_steps(job: PlannedJob, steps: range, options: TraceOptions) -> None:
    worst = worst_samples(job, steps)
    plans = {step: plan_at(job, step) for step in steps}
    samples = [
        _Sample(step, position, spans, worst.get(position))
        for step, plan in plans.items()
        for position, spans in zip(plan.positions(step), plan.documents(step), strict=True)
    ]
    samples.sort(key=lambda sample: math.inf if sample.loss is None else -sample.loss)
    whole_corpus = cache(Corpus)  # document numbers count from the start of the files, and a source may be a split

    def text_of(step: int, span: Span) -> str:
        corpus = whole_corpus(plans[step].data.corpora()[span.source].prefix)
        return decode(corpus, corpus[span.document][span.start : span.stop], _decoding(options))

    def as_json(sample: _Sample) -> dict[str, object]:
        documents = [span._asdict() for span in sample.spans]
        if options.decode:
            documents = [{**span._asdict(), "text": text_of(sample.step, span)} for span in sample.spans]
        fields: dict[str, object] = {"position": sample.position, "documents": documents}
        if len(steps) > 1:
            fields["step"] = sample.step
        if sample.loss is not None:
            fields["loss"] = sample.loss if math.isfinite(sample.loss) else None
        return fields

    if options.output.json:
        which = {"step": steps[0]} if len(steps) == 1 else {"steps": list(steps)}
        print(json.dumps({**which, "samples": list(map(as_json, samples))}))
        return
    for step, position, spans, loss in samples:
        print(
            f"step {step}, " * (len(steps) > 1)
            + f"position {position}"
            + ("" if loss is None else f", loss {loss:.4f}")
        )
        for span in spans:
            print(f"  {span.source}, document {span.document}, tokens {span.start} to {span.stop}")
            if options.decode:
                print("    " + printable(text_of(step, span)).replace("\n", "\n    "))


def _print_document(job: PlannedJob, document: int, options: TraceOptions) -> None:
    trace = trace_document(job, options.source, document)
    if options.output.json:
        print(json.dumps(asdict(trace)))
        return
    print(f"Steps with document {document}: {', '.join(map(str, trace.steps)) or 'none'}")
    if trace.steps_to_come:
        print(f"Still to come: {', '.join(map(str, trace.steps_to_come))}")
