"""megatron-ext trace"""

import argparse
import json
from typing import Any

from megatron_ext.cli import decoding, plan_sources
from megatron_ext.cli.plan_sources import Found
from megatron_ext.corpus.reader import Corpus
from megatron_ext.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    question = parser.add_mutually_exclusive_group(required=True)
    question.add_argument("--step", type=int, help="show this step's samples")
    question.add_argument(
        "--document", type=int, help="show the steps that hold this document, by its number in the files"
    )
    parser.add_argument("--source", help="the document's source, if there are several")
    parser.add_argument("--decode", action="store_true", help="with --step: show the text")
    parser.add_argument("--tokenizer", help="for decoding (default: the one in the corpus's sidecar)")
    parser.add_argument("--merge-file", help="GPT-2's merges; --tokenizer is then its vocabulary file")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    plan_sources.configure(parser)


def _step(found: Found, args: argparse.Namespace) -> dict[str, Any]:
    plan = next((plan() for last, plan in found.earlier if args.step <= last), found.plan)
    files = {name: Corpus(corpus.prefix) for name, corpus in plan.data.corpora().items()} if args.decode else {}
    samples = []
    for position, spans in zip(plan.positions(args.step), plan.documents(args.step), strict=True):
        parts: list[dict[str, Any]] = [span._asdict() for span in spans]
        for part, (source, document, start, stop) in zip(parts, spans, strict=True) if args.decode else ():
            part["text"] = decoding.decode(
                files[source], files[source][document][start:stop], decoding.DecodingOptions.from_values(vars(args))
            )
        samples.append({"position": position, "documents": parts})
    return {"step": args.step, "samples": samples}


def _document(found: Found, args: argparse.Namespace) -> dict[str, Any]:
    plans = [*((last, plan()) for last, plan in found.earlier), (found.plan.steps, found.plan)]
    names = list(dict.fromkeys(name for _, plan in plans for name in plan.data.corpora()))
    source = names[0] if args.source is None and len(names) == 1 else args.source
    if source not in names:
        raise ConfigError(f"--source must be one of {names!r:.400}.")
    steps, first = [], 1
    for last, plan in plans:
        if source in plan.data.corpora():
            steps += [step for step in plan.steps_with(source, args.document) if first <= step <= last]
        first = last + 1
    done = found.plan.steps if found.steps_done is None else found.steps_done
    seen, to_come = [step for step in steps if step <= done], [step for step in steps if step > done]
    return {"source": source, "document": args.document, "steps": seen, "steps_to_come": to_come}


def run(args: argparse.Namespace) -> None:
    if args.source if args.step is not None else args.decode:
        raise ConfigError("--decode goes with --step, and --source with --document.")
    answer = (_document if args.step is None else _step)(plan_sources.find(args), args)
    if args.json:
        print(json.dumps(answer))
    elif args.step is None:
        print(f"Steps with document {args.document}: {', '.join(map(str, answer['steps'])) or 'none'}")
        if answer["steps_to_come"]:
            print(f"Still to come: {', '.join(map(str, answer['steps_to_come']))}")
    else:
        for sample in answer["samples"]:
            print(f"position {sample['position']}")
            for part in sample["documents"]:
                print("  {source}, document {document}, tokens {start} to {stop}".format(**part))
                if args.decode:
                    print("    " + decoding.printable(part["text"]).replace("\n", "\n    "))
