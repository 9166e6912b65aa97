"""From a Trainer's options to a run that is ready for its next step. A refused job changes none of the run's files."""

import math
import secrets
import time
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from megatron_ext.background import Task
from megatron_ext.buckets.urls import is_url
from megatron_ext.corpus import tokenizers
from megatron_ext.corpus.reader import common_tokenizer
from megatron_ext.corpus.sidecar import TokenizerRecord
from megatron_ext.errors import ConfigError, ResumeError
from megatron_ext.files import StrPath
from megatron_ext.loading.batches import Batch
from megatron_ext.loading.loaders import Loaders, build_loaders
from megatron_ext.mcore.model import chunks, own
from megatron_ext.mcore.model.architecture import architecture_of
from megatron_ext.mcore.optim import optimizer as optimizers
from megatron_ext.mcore.optim.learning_rate import LearningRate, LRSchedule, rates_of
from megatron_ext.mcore.runtime import backend
from megatron_ext.mcore.schedule.calculator import register_microbatch_calculator
from megatron_ext.mcore.schedule.schedulers import PipelineScheduler
from megatron_ext.plan import Plan
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.runfolder.history import History, Parent
from megatron_ext.runfolder.journal import Journal
from megatron_ext.runfolder.manifest import DEFAULTS, Manifest, Rates
from megatron_ext.train import agreement, finetune, takeover
from megatron_ext.train.attribution import Attribution
from megatron_ext.train.checkpointer import Checkpointer
from megatron_ext.train.console import Console
from megatron_ext.train.journal import JournalAtStart
from megatron_ext.train.logger_group import LoggerGroup
from megatron_ext.train.loggers import built_in_loggers
from megatron_ext.train.recovery import LEADS, Recovery
from megatron_ext.train.restore import restore, restore_weights, unrecorded_settings
from megatron_ext.train.start import (
    Checkpoint,
    Fresh,
    Resume,
    StartingPoint,
    StockWeights,
    TakeOver,
    WeightsOnly,
    starting_point,
)
from megatron_ext.train.state import TrainingState
from megatron_ext.train.stepper import Stepper
from megatron_ext.weights.pretrained import check_tokenizer
from megatron_ext.weights.saved import diverged_message
from megatron_ext.weights.stock import StockCheckpoint

if TYPE_CHECKING:
    from megatron_ext.train.trainer import Trainer

_OPTIMIZER_BEGINS_ANEW = "the optimizer's state begins anew, as at every resume with --no-load-optim."


def _progress_at(start: StartingPoint) -> Manifest | StockCheckpoint | None:
    """Where the run stands, if it goes on and does not begin."""
    if isinstance(start, Resume):
        return start.checkpoint.manifest
    if isinstance(start, TakeOver):
        return start.stock
    return None


def _has_old_defaults(start: StartingPoint) -> bool:
    """Whether the run must continue as one that today's checks would refuse."""
    return isinstance(start, TakeOver) or (isinstance(start, Resume) and start.checkpoint.manifest.defaults < DEFAULTS)


def _without_padding_mask(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name != "padding_mask"}


class Setup:
    """The start of one job. It only reads the Trainer's `options`. What must be undone at the end goes to `cleanup`."""

    def __init__(self, options: "Trainer", state: TrainingState, console: Console, cleanup: ExitStack) -> None:
        self._options = options
        self._world = options.world
        self._state = state
        self._console = console
        self._cleanup = cleanup
        self._config = chunks.unwrap(state.chunks[0]).config
        self._schedule = options.lr_schedule or LRSchedule(style="constant")

    def run(self) -> tuple[Stepper, Checkpointer | None]:
        """A collective. There is no checkpointer without a run folder."""
        options = self._options

        # Check the job.
        chunks.check_positions(self._state.chunks[0], options.plan.longest_seq_length)
        folder = None if options.directory is None else self._claim(options.directory)
        self._check_agreement(folder)

        # Find where it begins, and load that.
        journal = JournalAtStart(options, self._state, folder) if folder else None
        start = self._starting_point(folder, journal)
        plan, history = self._history(start, folder)
        plan = history.applied_to(plan)
        self._check_what_is_left(plan, start)
        self._schedule.horizons(plan)  # refuses a warm-up that is too long
        if not _has_old_defaults(start):
            self._schedule.check_wsd(plan)
        self._state.tokenizer = self._world.from_rank_0(lambda: self._tokenizer(start, plan))
        self._load(start, plan)
        chunks.check_replicas(self._world, self._state.chunks)
        self._state.rates = self._rates(start, plan)
        stepper = self._stepper(plan, history, self._loggers(plan, folder))
        self._history_so_far = history
        if (progress := _progress_at(start)) and progress.next_lr is not None:
            self._compare_learning_rate(stepper.set_learning_rates(), progress.next_lr)

        # Nothing can refuse the job any more, so write to its folder.
        checkpointer = None
        if folder and journal:
            resumed_from = start.checkpoint if isinstance(start, Resume) else None
            checkpointer = self._checkpointer(stepper, folder, journal.with_this_job(start, plan), resumed_from)
        self._start_loggers(stepper.loggers, folder)
        self._announce(plan)
        return stepper, checkpointer

    def adopt_new_folder(self, stepper: Stepper) -> Checkpointer:
        """Give a run that is under way without a folder a new one. A collective."""
        own.check_can_be_saved(self._state.chunks[0])
        optimizers.check_usable(self._state.optimizers, saved=True)
        name = f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        folder = self._claim(self._world.broadcast_object(Path("runs", name).absolute()))
        agreement.check_shared_folder(self._world, folder)
        journal = JournalAtStart(self._options, self._state, folder).with_this_job(Fresh(), stepper.plan)
        checkpointer = self._checkpointer(stepper, folder, journal, None)
        self._start_loggers(stepper.loggers, folder)
        return checkpointer

    def _checkpointer(
        self, stepper: Stepper, folder: RunFolder, journal: Journal, resumed_from: Checkpoint | None
    ) -> Checkpointer:
        options = self._options
        checkpointer = Checkpointer(
            self._world,
            folder,
            self._state,
            self._history_so_far,
            journal,
            [corpus for corpus in stepper.plan.data.corpora().values() if not is_url(corpus.prefix)],
            self._console,
            options.keep_checkpoints,
            options.save_retain_interval,
            options.parallel_save,
            rollback_reach=max(LEADS) + 1 if options.rollback_on_spike else None,
        )
        stepper.recovery = Recovery(
            checkpointer, stepper.plan, options.rollback_on_spike, options.spike_steps, options.max_rollbacks
        )
        self._cleanup.callback(checkpointer.close)
        checkpointer.take_over(resumed_from)
        return checkpointer

    def _start_loggers(self, loggers: LoggerGroup, folder: RunFolder | None) -> None:
        with self._world.together():
            if folder:
                loggers.use_folder(folder.path)
            loggers.start(self._state.step)
            loggers.raise_failure()

    def _tokenizer(self, start: StartingPoint, plan: Plan) -> TokenizerRecord | None:
        """That of the weights from now on. Data whose ids mean other text than theirs is refused."""
        earlier = chunks.tokenizer_of(self._state.chunks[0])
        if isinstance(start, Resume | WeightsOnly):
            earlier = start.checkpoint.manifest.known_tokenizer() or earlier
            check_tokenizer(earlier, plan.corpora())
        corpora = plan.data.corpora().values()
        record = tokenizers.after(earlier, common_tokenizer(corpora))
        return record and tokenizers.combined([record], (corpus.eod_token for corpus in corpora))

    def load_starting_weights(self) -> None:
        """Give the model the weights that the run will begin with, and change nothing else of it. A collective."""
        options = self._options
        folder = None if options.directory is None else RunFolder(options.directory)
        start = self._starting_point(folder, JournalAtStart(options, self._state, folder) if folder else None)
        if isinstance(start, Resume):
            manifest = start.checkpoint.manifest
            self._state.rope.select(manifest.history.plan.lengths.length_at(max(0, manifest.consumed_samples - 1)))
        if isinstance(start, Resume | WeightsOnly):
            restore_weights(self._world, self._state, start.checkpoint)
        elif isinstance(start, TakeOver | StockWeights):
            takeover.restore_weights(self._world, self._state, start.stock, new_run=True)

    def _starting_point(self, folder: RunFolder | None, journal: JournalAtStart | None) -> StartingPoint:
        options = self._options
        load = None if options.load is None else RunFolder(options.load)
        up_to = journal.newest_step(self._console) if journal else None
        return starting_point(self._world, folder, load, options.finetune, self._console, up_to, options.load_step)

    def _claim(self, directory: StrPath) -> RunFolder:
        with self._world.together():
            folder = RunFolder(directory)
            if self._world.rank == 0:
                self._cleanup.enter_context(folder.claim())
                folder.check_version()
        return folder

    def _check_agreement(self, folder: RunFolder | None) -> None:
        options = self._options
        agreement.share_fingerprints(self._world, options.plan.corpora())
        with self._world.together():
            description = options.plan.description
            check_tokenizer(chunks.tokenizer_of(self._state.chunks[0]), options.plan.corpora())
        settings = {
            "the layout": asdict(self._world.layout),
            "the learning-rate schedule": asdict(self._schedule),
            "the learning rates": [optimizers.members(each)[0].config.lr for each in self._state.optimizers.values()],
            "the sequence lengths": options.plan.seq_lengths.table,
            "the rope bases": sorted((options.rotary_bases or {}).items()),
            "roll-backs": [options.rollback_on_spike, options.spike_steps, options.spike_margin, options.max_rollbacks],
            "load_step and branch": [options.load_step, options.branch],
            "seed": options.seed,
            "eval_interval": options.eval_interval,
            "eval_iters": options.eval_iters,
            "eval_batch_size": options.eval_batch_size,
            "full_validation": options.full_validation,
            "save_interval": options.save_interval,
            "save_interval_minutes": float(options.save_interval_minutes),
            "keep_checkpoints": options.keep_checkpoints,
            "load_optimizer": options.load_optimizer,
            "log_params_norm": options.log_params_norm and max(1, options.log_interval),
            "async_save": options.async_save,
            "parallel_save": options.parallel_save,
            "exit_interval": options.exit_interval,
        }
        agreement.check_same_job(self._world, description, architecture_of(self._state.chunks[0]), settings)
        if folder:
            agreement.check_shared_folder(self._world, folder)

    def _history(self, start: StartingPoint, folder: RunFolder | None) -> tuple[Plan, History]:
        """The plan with the run's sequence lengths. The history has the past batch sizes, and this layout's to come."""
        options = self._options
        world = self._world
        allow_change = options.allow_plan_change
        decrease = options.decrease_batch_size_if_needed
        running = partial(world.layout.running_batch, data_parallel_size=world.data_size, decrease=decrease)
        if options.branch and not isinstance(start, Resume):
            raise ResumeError("a branch needs a checkpoint of ours to go on from, with its optimizer and its data.")
        if isinstance(start, TakeOver):
            return takeover.history_of(world, start.stock, options.plan, running, allow_change, self._console)
        if not isinstance(start, Resume):
            plan = options.plan.with_chosen_packing().as_it_runs(running)
            return plan, History.begin(plan.description, running(plan.batch))
        manifest = start.checkpoint.manifest
        history = manifest.history
        if not (folder and folder.holds(start.checkpoint.path)):
            parent = world.broadcast_object(str(start.checkpoint.path.parent.parent))
            history = replace(history, parent=Parent(parent, manifest.step, manifest.consumed_samples))
        with world.together():  # a branch opens its parent's corpora
            plan = options.plan.with_chosen_packing(history.plan.streamed())
            resumed = history.resumed(plan, manifest.consumed_samples, running, allow_change, options.branch)
        return resumed

    def _check_what_is_left(self, plan: Plan, start: StartingPoint) -> None:
        consumed = 0
        if progress := _progress_at(start):
            consumed = progress.consumed_samples
            if progress.step > plan.steps:
                raise ResumeError(
                    f"the run is at step {progress.step}, past the plan's last step, {plan.steps}. Make it longer."
                )
        self._world.layout.check_batch(plan.batch, self._world.data_size, consumed)
        for repeat in self._world.from_rank_0(lambda: plan.repeats(consumed)):
            self._console.warning(repeat)

    def _load(self, start: StartingPoint, plan: Plan) -> None:
        if isinstance(start, Fresh):
            return
        if isinstance(start, TakeOver | StockWeights):
            self._load_stock(start)
            return
        state = self._state
        checkpoint = start.checkpoint
        architecture = architecture_of(state.chunks[0])
        if unrecorded := unrecorded_settings(checkpoint.manifest.model, architecture):
            self._console.warning(unrecorded)
        if isinstance(start, WeightsOnly):
            restore_weights(self._world, state, checkpoint)
            self._check_finite(checkpoint.path, checkpoint.manifest)
            self._console.info(f"A new run begins with the weights of {checkpoint.path}")
            doubts = self._world.from_rank_0(lambda: list(finetune.doubts(checkpoint.manifest, architecture, plan)))
            for doubt in doubts:
                self._console.warning(doubt)
        else:
            restore(self._world, state, checkpoint, plan.seq_lengths, with_optimizers=self._options.load_optimizer)
            if not self._options.load_optimizer:
                self._console.warning(_OPTIMIZER_BEGINS_ANEW)
            self._console.info(f"Resumed from {checkpoint.path}: step {state.step}, {state.consumed_samples} samples")

    def _check_finite(self, path: Path, manifest: Manifest | None) -> None:
        is_finite = math.isfinite(chunks.weight_norm(self._world, self._state.chunks))
        if not is_finite or (manifest and manifest.has_diverged()):
            raise ResumeError(self._world.from_rank_0(lambda: diverged_message(path, manifest)))

    def _load_stock(self, start: TakeOver | StockWeights) -> None:
        state = self._state
        path = start.stock.path
        if isinstance(start, StockWeights):
            takeover.restore_weights(self._world, state, start.stock, new_run=True)
            self._check_finite(path, None)
            self._console.info(f"A new run begins with the weights of {path}")
            return
        takeover.restore(self._world, state, start.stock, self._options.load_optimizer)
        if not self._options.load_optimizer:
            self._console.warning(_OPTIMIZER_BEGINS_ANEW)
        self._console.info(f"Took over from {path}: step {state.step}, {state.consumed_samples} samples")

    def _rates(self, start: StartingPoint, plan: Plan) -> dict[str, Rates]:
        rates = {name: rates_of(self._schedule, plan, each) for name, each in self._state.optimizers.items()}
        progress = _progress_at(start)
        if not (self._options.use_checkpoint_schedule and progress):
            return rates
        stored = progress.rates
        if stored is None:
            self._console.warning("the checkpoint does not record its schedule, so this job's is used.")
            return rates
        if isinstance(stored, Rates):  # a stock run has one schedule
            return dict.fromkeys(rates, stored)
        return {name: stored.get(name, own) for name, own in rates.items()}

    def _compare_learning_rate(self, rate: float, expected: float) -> None:
        if not math.isclose(rate, expected, rel_tol=1e-9):
            self._console.warning(f"the new settings move the next learning rate from {expected:.4g} to {rate:.4g}.")

    def _stepper(self, plan: Plan, history: History, loggers: LoggerGroup) -> Stepper:
        world = self._world
        state = self._state
        calculator = register_microbatch_calculator(
            plan.batch,
            world.layout.micro_batch_size,
            world.data_size,
            consumed_samples=state.consumed_samples,
            replace=True,
        )
        optimizers.connect(state.chunks, state.optimizers)
        return Stepper(
            world=world,
            plan=plan,
            state=state,
            seed=self._options.seed,
            loaders=self._loaders(plan),
            scheduler=self._scheduler(plan),
            calculator=calculator,
            learning_rates=[LearningRate(state.rates[name], each, plan) for name, each in state.optimizers.items()],
            loggers=loggers,
            data_changes=history.data_changes(),
            attribution=Attribution(plan.data),
            spike_margin=self._options.spike_margin,
            norm_interval=max(1, self._options.log_interval) if self._options.log_params_norm else 0,
        )

    def _loaders(self, plan: Plan) -> Loaders:
        options = self._options
        loaders = build_loaders(
            self._world,
            plan,
            consumed_samples=self._state.consumed_samples,
            eval_iters=options.eval_iters,
            eval_batch_size=options.eval_batch_size,
            full_validation=options.full_validation,
            num_workers=options.num_workers,
            vocab_size=chunks.vocab_size(self._state.chunks[0]),
            every_stage=options.forward_step is not None or bool(self._config.mtp_num_layers),
        )
        self._cleanup.callback(loaders.close)
        return loaders

    def _scheduler(self, plan: Plan) -> PipelineScheduler:
        """On a single pipeline stage, it simply accumulates gradients."""
        forward_step = self._options.forward_step
        all_data = (plan.data, *plan.valid.values(), *plan.test.values())
        layout = self._world.layout
        packed = {data.masks.reset_attention_mask and layout.context == 1 for data in all_data}  # as one long row
        seq_length, *others = plan.seq_lengths.lengths_between(self._state.consumed_samples, plan.samples)
        if self._config.tp_comm_overlap:
            if {*others, *(data.seq_length for data in all_data[1:])} - {seq_length}:
                raise ConfigError(
                    "tp_comm_overlap has buffers for one sequence length. Resume with each length in turn."
                )
            backend.check_overlapped_messages(seq_length * layout.micro_batch_size // layout.context)
        model = self._state.chunks
        if self._state.defaults < 2 and self._config.num_moe_experts and plan.data.masks.whole_documents:
            return PipelineScheduler(self._world, model, forward_step, data_process_func=_without_padding_mask)
        if forward_step is not None or len(packed) > 1:
            return PipelineScheduler(self._world, model, forward_step)
        return PipelineScheduler(self._world, model, seq_length=seq_length, packed=packed.pop())

    def _loggers(self, plan: Plan, folder: RunFolder | None) -> LoggerGroup:
        options = self._options
        loggers = LoggerGroup()
        with self._world.together():
            if self._world.rank == 0:
                may_save = bool(folder or options.save_interval_minutes)
                built_in = built_in_loggers(
                    plan, may_save, options.log_interval, options.tensorboard_dir, options.tensorboard_log_interval
                )
                loggers = LoggerGroup([*built_in, *options.loggers])
        self._cleanup.callback(loggers.close)
        return loggers

    def _announce(self, plan: Plan) -> None:
        world = self._world
        layout = world.layout
        sizes = [f"TP={layout.tensor}", f"PP={layout.pipeline}", f"DP={world.data_size}"]
        for name, size in {"VP": layout.virtual, "CP": layout.context, "EP": layout.expert}.items():
            if size > 1:
                sizes.append(f"{name}={size}")
        layers = backend.describe_model(self._state.chunks)
        self._console.info(f"{world.size} {world.device.type} ranks, {' x '.join(sizes)}; {layers}")
        self._console.info(f"{plan.steps} steps, {plan.tokens:,} tokens; global batch {plan.batch}")
        for start, length in plan.seq_lengths.table[1:]:
            self._console.info(f"From step {plan.batch.steps_in(start) + 1} on, a sample has {length} tokens")
        for note in Task(world, lambda _: list(plan.packing_notes()) if world.rank == 0 else []).result():
            self._console.warning(f"{note}.")
        if self._state.step == plan.steps:
            self._console.info("The run is finished already")
