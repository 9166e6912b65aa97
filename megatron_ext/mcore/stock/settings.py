"""The settings of a stock Megatron job, wherever its version keeps them, and what they mean for us."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

from megatron_ext.batch import BatchSchedule
from megatron_ext.data.gpt import GPTDataset
from megatron_ext.data.lists import PARTS, DataLists, DataPaths
from megatron_ext.errors import ConfigError
from megatron_ext.plan import Plan

if TYPE_CHECKING:
    from megatron.training.config import CheckpointConfig, SchedulerConfig, TrainingConfig, ValidationConfig

TrainSettings: TypeAlias = "TrainingConfig | Namespace"

# Names in Megatron's namespace. Not every version has them all.
_MASK_FLAGS = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")
_DATA_PATH_FLAGS = (
    "data_path",
    "data_args_path",
    "train_data_path",
    "valid_data_path",
    "test_data_path",
    "per_split_data_args_path",
)
_OTHER_DATASET_FLAGS = (
    "mock_data",
    "sft",
    "fim_data",
    "dataloader_inter_document_masking",
    "use_varlen_dataset",
    "phase_transition_iterations",
)


class Settings:
    """An initialised Megatron's settings.

    Up to 0.20 everything is in its parsed flags. 0.21 reads some from a run config, and counts in a train state.

    Args:
        global_vars: The module `megatron.training.global_vars`.

    Attributes:
        args: The parsed flags.
        train: Where this version reads the batch size, the length and the reasons to exit.
        checkpoint: Where it reads --save and --load.
        scheduler: Where it reads the learning-rate schedule.
        validation: Where it reads the evaluation settings.
    """

    def __init__(self, global_vars: ModuleType) -> None:
        self._global_vars = global_vars
        self._has_run_config = hasattr(global_vars, "get_train_state")
        self.args: Namespace = global_vars.get_args()
        self.train: TrainSettings = self.args
        self.checkpoint: CheckpointConfig | Namespace = self.args
        self.scheduler: SchedulerConfig | Namespace = self.args
        self.validation: ValidationConfig | Namespace = self.args
        if self._has_run_config:
            config = global_vars.get_run_config()
            self.train = config.train
            self.checkpoint = config.checkpoint
            self.scheduler = config.scheduler
            self.validation = config.validation

    @property
    def consumed_samples(self) -> int:
        """The training samples that the run has consumed. After a load, those of the checkpoint."""
        if self._has_run_config:
            return int(self._global_vars.get_train_state().consumed_train_samples)
        return int(self.args.consumed_train_samples)

    @property
    def batch_stages(self) -> str | None:
        """The text of --step-batch-size-schedule, which older versions lack."""
        return getattr(self.train, "step_batch_size_schedule", None)

    @property
    def gives_batch_schedule(self) -> bool:
        """Whether the flags ask for a ramp or for stages."""
        return bool(self.batch_stages or self.train.rampup_batch_size)

    @property
    def converts_horizons(self) -> bool:
        """Whether Megatron itself has turned iterations into samples along the batch schedule."""
        return self._has_run_config and bool(self.batch_stages)

    @contextmanager
    def with_seq_length(self, seq_length: int) -> Iterator[None]:
        """Within the block, Megatron and the script expect samples of this length."""
        places = [(self.args, "seq_length")]
        if self._has_run_config:
            places.append((self._global_vars.get_run_config().model.transformer, "max_seq_length_per_sample"))
        with ExitStack() as undo:
            if seq_length != self.args.seq_length:
                for owner, name in places:
                    undo.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, seq_length)
            yield

    def batch(self) -> BatchSchedule:
        """The batch schedule that the flags give."""
        if not self.batch_stages:
            return BatchSchedule.from_flags(self.train.global_batch_size, self.train.rampup_batch_size)
        if self.train.rampup_batch_size:
            raise ConfigError("--rampup-batch-size and --step-batch-size-schedule cannot both be given.")
        return BatchSchedule.stages(self.batch_stages).resolve(self.args.seq_length)

    def steps(self, batch: BatchSchedule) -> int | None:
        """The length that the flags give, in steps of `batch`."""
        if self.train.train_samples:
            return batch.steps_in(self.train.train_samples)
        steps: int | None = self.train.train_iters
        return steps

    def check_validation(self) -> None:
        """Refuse now what would crash Megatron at its first evaluation."""
        if self.validation.full_validation and not self.validation.multiple_validation_sets:
            raise ConfigError(
                "with --full-validation alone, Megatron fails at its first evaluation. "
                "Add --multiple-validation-sets, even for one set."
            )

    def check_against(self, plan: Plan, plan_from_flags: bool) -> None:
        """Refuse flags that contradict the plan. With `plan_from_flags`, the data paths are the plan's own."""
        self._check_values(plan)
        self._refuse_flags(_OTHER_DATASET_FLAGS)
        if not plan_from_flags:
            self._refuse_flags(_DATA_PATH_FLAGS)
        if not plan.valid and (self.validation.eval_iters or self.validation.full_validation):
            raise ConfigError("there is no validation data. Add some, or give --eval-iters 0.")
        if len(plan.valid) > 1 and not self.validation.multiple_validation_sets:
            raise ConfigError(f"there are {len(plan.valid)} validation sets, which needs --multiple-validation-sets.")
        vocab_size = getattr(self.args, "padded_vocab_size", None)
        if vocab_size:
            plan.check_vocabulary(vocab_size)

    def _check_values(self, plan: Plan) -> None:
        batch = self.batch()
        _check_equal("--seq-length", self.args.seq_length, plan.longest_seq_length)
        for name, data in {**plan.valid, **plan.test}.items():
            _check_equal(f"the length of the set {name}", self.args.seq_length, data.seq_length)
        if self.train.decrease_batch_size_if_needed and len(plan.seq_lengths.table) > 1:
            raise ConfigError("with --decrease-batch-size-if-needed, the length could change within a step.")
        if self.gives_batch_schedule:
            _check_equal("the batch schedule", batch, plan.batch)
        _check_equal("--global-batch-size", batch.final_size, plan.batch.final_size)
        _check_equal("the number of steps", self.steps(plan.batch), plan.steps)
        if self.args.dataloader_type:
            _check_equal("--dataloader-type", self.args.dataloader_type, "single")
        for name in _MASK_FLAGS:
            if getattr(self.args, name):
                _check_equal(_flag(name), True, getattr(plan.data.masks, name))

    def _refuse_flags(self, names: tuple[str, ...]) -> None:
        for name in names:
            if getattr(self.args, name, None):
                raise ConfigError(f"{_flag(name)} contradicts the plan, which supplies the data. Leave it out.")

    def instant_plan(self) -> Plan:
        """A plan that reads the corpora of the job's own data flags, in our order."""
        batch = self.batch()
        lists = DataLists.from_paths(self._data_paths())
        make = self._dataset_maker()
        train, valid, test = (lists.blend(part, make) for part in PARTS)
        if train is None:
            raise ConfigError(f"the split {self.args.split!r} gives training no share.")
        length = f"{self.steps(batch)} steps"
        if valid and self.args.multiple_validation_sets:
            return Plan(train, batch, length, valid=valid.sources, test=test)
        return Plan(train, batch, length, valid=valid, test=test)

    def _data_paths(self) -> DataPaths:
        return DataPaths(
            data_path=self.args.data_path,
            data_args_path=self.args.data_args_path,
            split=self.args.split,
            train_data_path=self.args.train_data_path,
            valid_data_path=self.args.valid_data_path,
            test_data_path=self.args.test_data_path,
            per_split_data_args_path=self.args.per_split_data_args_path,
            mmap_bin_files=self.args.mmap_bin_files,
        )

    def _dataset_maker(self) -> partial[GPTDataset]:
        masks = {name: getattr(self.args, name) for name in _MASK_FLAGS}
        eod_token = None
        if any(masks.values()):  # not every tokenizer has one
            eod_token = self._global_vars.get_tokenizer().eod
        return partial(GPTDataset, seq_length=self.args.seq_length, seed=self.args.seed, eod_token=eod_token, **masks)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_equal(setting: str, given: object, planned: object) -> None:
    if given != planned:
        raise ConfigError(f"{setting} is {given} by the flags, and {planned} in the plan. Make them agree.")
