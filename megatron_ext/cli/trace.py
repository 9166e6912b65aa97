"""megatron-ext trace"""

import json
from dataclasses import asdict, dataclass, replace
from functools import cache

from megatron_ext.cli.decoding import DecodingOptions, OutputOptions, decode, printable
from megatron_ext.corpus.reader import Corpus
from megatron_ext.data.source import Span
from megatron_ext.dryrun.job import PlannedJob
from megatron_ext.dryrun.target import TargetOptions, find_job
from megatron_ext.dryrun.trace import plan_at, trace_document
from megatron_ext.errors import ConfigError
from megatron_ext.options import NonNegativeInt, Options, PositiveInt, group, option


@dataclass(frozen=True, kw_only=True)
class TraceOptions(Options):
    step: PositiveInt | None = option(None, "show the documents in this step's samples")
    document: NonNegativeInt | None = option(None, "show the steps that hold this document, by its number in the files")
    source: str | None = option(None, "with --document: its source, if there are several")
    decode: bool = option(False, "with --step: show the text")
    output: OutputOptions = group(OutputOptions, "output")
    job: TargetOptions = group(TargetOptions, "which job")


OPTIONS = TraceOptions


def run(options: TraceOptions) -> None:
    if (options.step is None) == (options.document is None):
        raise ConfigError("give one of --step and --document.")
    if (options.decode and options.step is None) or (options.source and options.document is None):
        raise ConfigError("--decode goes with --step, and --source with --document.")
    job = find_job(_without_lone_merges(options.job))
    if options.step is not None:
        _print_step(job, options.step, options)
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


def _print_step(job: PlannedJob, step: int, options: TraceOptions) -> None:
    plan = plan_at(job, step)
    samples = dict(zip(plan.positions(step), plan.documents(step), strict=True))

    @cache
    def whole_corpus(source: str) -> Corpus:
        """Document numbers count from the start of the files, and a source may be a split of them."""
        return Corpus(plan.data.corpora()[source].prefix)

    def text_of(span: Span) -> str:
        corpus = whole_corpus(span.source)
        return decode(corpus, corpus[span.document][span.start : span.stop], _decoding(options))

    def as_json(span: Span) -> dict[str, object]:
        if options.decode:
            return {**span._asdict(), "text": text_of(span)}
        return span._asdict()

    if options.output.json:
        listed = [{"position": position, "documents": list(map(as_json, spans))} for position, spans in samples.items()]
        print(json.dumps({"step": step, "samples": listed}))
        return
    for position, spans in samples.items():
        print(f"position {position}")
        for span in spans:
            print(f"  {span.source}, document {span.document}, tokens {span.start} to {span.stop}")
            if options.decode:
                print("    " + printable(text_of(span)).replace("\n", "\n    "))


def _print_document(job: PlannedJob, document: int, options: TraceOptions) -> None:
    trace = trace_document(job, options.source, document)
    if options.output.json:
        print(json.dumps(asdict(trace)))
        return
    print(f"Steps with document {document}: {', '.join(map(str, trace.steps)) or 'none'}")
    if trace.steps_to_come:
        print(f"Still to come: {', '.join(map(str, trace.steps_to_come))}")
