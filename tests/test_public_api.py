"""Programs written against a release must keep working: lines may be added to the pinned list, and never changed."""

import dataclasses
import inspect
import pkgutil

import megatron_ext as mx
from megatron_ext import cli, testing
from megatron_ext.data.source import Span
from megatron_ext.loading.loaders import Loaders
from megatron_ext.mcore.schedule.schedulers import StepOutput
from megatron_ext.preprocess.join import Summary
from megatron_ext.step.accumulation import TrainStepResult
from megatron_ext.step.policy import Update
from megatron_ext.train.results import Evaluation, StepResult
from tests.helpers import ROOT

PINNED = ROOT / "tests/fixtures/public_api.txt"
RESULTS = (StepResult, Evaluation, StepOutput, TrainStepResult, Update, Summary, Span, Loaders, mx.World, mx.Plan)
MEMBERS = {
    "Corpus": "split select sequences loss_mask has_loss_mask close num_tokens prefix dtype eod_token tokenizer",
    "CorpusWriter": "add add_sequences close abort",
    "GPTDataset": "take documents",
    "Blend": "take locate documents counts",
    "MegatronOrder": "take documents",
    "BatchSchedule": "constant rampup stages from_flags resolve size_at steps_in consumed_after",
    "Plan": "positions documents steps_with tokens seq_length take seq_length_at",
    "Layout": "data_parallel_size",
    "World": "any_rank broadcast_flags broadcast_object together is_first_stage is_last_stage",
    "NonPipelineScheduler": "forward_backward_step",
    "PipelineScheduler": "forward_backward_step",
    "StepPolicy": "state_dict load_state_dict",
    "Trainer": "run save restore evaluate request_stop step consumed_samples",
    "Logger": "start log_step log_evaluation flush close",
    "DataModule": "add_arguments from_arguments consumed_samples",
}


def signature(name, value):
    """A line for each parameter, with its place if it has one, so that adding a keyword changes no other line."""
    yield name
    if callable(value) and name != "World" and not name.endswith("Error") and name != "BatchSchedule":
        parameters = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
        for place, each in enumerate(parameters):
            where = place if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.description
            yield f"{name}({where}: {each.name}{'' if each.default is each.empty else f'={each.default!r}'})"


def fields(name, kind):
    """A line for each field and property of a result. A tuple's fields have their places, as it can be unpacked."""
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{each.name}" for each in dataclasses.fields(kind) if not each.name.startswith("_"))
    else:
        yield from (f"{name}[{place}] = {each}" for place, each in enumerate(kind._fields))
    for member, value in vars(kind).items():
        if isinstance(value, property) and not member.startswith("_"):
            yield f"{name}.{member}"


def surface():
    for kind in RESULTS:
        yield from fields(f"result {kind.__name__}", kind)
    for name in mx.__all__:
        yield from signature(name, getattr(mx, name))
        for member in MEMBERS.get(name, "").split():
            yield from signature(f"{name}.{member}", getattr(getattr(mx, name), member))
    yield from signature("testing.run_on_ranks", testing.run_on_ranks)
    defaults = cli.parse("pretrain", [])  # these three groups follow the installed Megatron
    generated = {
        each.name
        for group in (defaults.further_model, defaults.further_optimizer, defaults.ddp)
        for each, _ in group.items()
    }
    for command in cli.COMMANDS:
        recipe = {option for action in cli.parser_for("pretrain")._actions for option in action.option_strings}
        if command == "trace":
            recipe.remove("--merge-file")  # it has a meaning of its own there
        for action in cli.parser_for(command)._actions:
            for option in action.option_strings or [action.dest]:
                if action.dest in generated:
                    continue
                if option not in ("-h", "--help") and not (
                    command in ("plan", "trace", "rehearse") and option in recipe
                ):
                    yield f"megatron-ext {command} {option} = {action.default}"


def test_names_signatures_and_flags_are_the_pinned_ones():
    assert sorted(surface()) == sorted(PINNED.read_text().splitlines())


def test_import_paths_that_the_docs_and_examples_gave_still_lead_somewhere():
    for path in ("testing:run_on_ranks", "cli:main", "cli.megatron_tools", "cli.rank", "cli.demo:make_corpora"):
        assert pkgutil.resolve_name(f"megatron_ext.{path}")
