"""The settings of a stock Megatron job, wherever its version keeps them, and what they mean for us."""

from dataclasses import fields
from functools import partial
from typing import Any

from megatron_ext.batch import BatchSchedule
from megatron_ext.data.gpt import GPTDataset
from megatron_ext.data.lists import PARTS, DataLists, DataPaths
from megatron_ext.errors import ConfigError
from megatron_ext.plan import Plan

_MASKS = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")
_DATA_FLAGS = (
    "data_path data_args_path train_data_path valid_data_path test_data_path per_split_data_args_path mock_data"
)
_OTHER_DATASETS = (
    "mock_data sft fim_data dataloader_inter_document_masking use_varlen_dataset phase_transition_iterations"
)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Settings:
    """Up to 0.20 everything is in `args`. 0.21 has a config and a train state beside it."""

    def __init__(self, global_vars: Any) -> None:
        self.args, self._vars = global_vars.get_args(), global_vars
        self._config = global_vars.get_run_config() if hasattr(global_vars, "get_train_state") else None
        self.train = self._config.train if self._config else self.args
        self.checkpoint = self._config.checkpoint if self._config else self.args
        self.scheduler = self._config.scheduler if self._config else self.args
        self.validation = self._config.validation if self._config else self.args

    @property
    def consumed_samples(self) -> int:
        return int((self._vars.get_train_state() if self._config else self.args).consumed_train_samples)

    @property
    def stages(self) -> str | None:
        return getattr(self.train, "step_batch_size_schedule", None)

    @property
    def converts_horizons(self) -> bool:
        """Whether Megatron itself has turned iterations into samples along the batch schedule."""
        return bool(self._config and self.stages)

    def batch(self) -> BatchSchedule:
        if self.stages and self.train.rampup_batch_size:
            raise ConfigError("--rampup-batch-size and --step-batch-size-schedule cannot both be given.")
        if self.stages:
            return BatchSchedule.stages(self.stages).resolve(self.args.seq_length)
        return BatchSchedule.from_flags(self.train.global_batch_size, self.train.rampup_batch_size)

    def steps(self, batch: BatchSchedule) -> int | None:
        return batch.steps_in(self.train.train_samples) if self.train.train_samples else self.train.train_iters

    def check_validation(self) -> None:
        if self.validation.full_validation and not self.validation.multiple_validation_sets:
            raise ConfigError(
                "with --full-validation alone, Megatron fails at its first evaluation. "
                "Add --multiple-validation-sets, even for one set."
            )

    def check_against(self, plan: Plan, own_data: bool) -> None:
        """Refuse flags that contradict the plan."""
        args, gives_schedule = self.args, self.stages or self.train.rampup_batch_size
        pairs = {
            "--seq-length": (args.seq_length, plan.seq_length),
            "the batch schedule": (self.batch(), plan.batch) if gives_schedule else (None, None),
            "--global-batch-size": (self.batch().final_size, plan.batch.final_size),
            "the number of steps": (self.steps(plan.batch), plan.steps),
            "--dataloader-type": (args.dataloader_type or "single", "single"),
            **{
                _flag(name): (getattr(args, name), getattr(plan.data.masks, name))
                for name in _MASKS
                if getattr(args, name)
            },
        }
        for name, (given, planned) in pairs.items():
            if given != planned:
                raise ConfigError(f"{name} is {given} by the flags, and {planned} in the plan. Make them agree.")
        for name in (_OTHER_DATASETS + ("" if own_data else f" {_DATA_FLAGS}")).split():
            if getattr(args, name, None):
                raise ConfigError(f"{_flag(name)} contradicts the plan, which supplies the data. Leave it out.")
        if not plan.valid and (self.validation.eval_iters or self.validation.full_validation):
            raise ConfigError("there is no validation data. Add some, or give --eval-iters 0.")
        if len(plan.valid) > 1 and not self.validation.multiple_validation_sets:
            raise ConfigError(f"there are {len(plan.valid)} validation sets, which needs --multiple-validation-sets.")
        if vocab_size := getattr(args, "padded_vocab_size", None):
            plan.check_vocabulary(vocab_size)

    def instant_plan(self) -> Plan:
        """The job's own data flags, in our order."""
        args, batch, lists = (
            self.args,
            self.batch(),
            DataLists.from_paths(DataPaths(**{each.name: getattr(self.args, each.name) for each in fields(DataPaths)})),
        )
        masks = {name: getattr(args, name) for name in _MASKS}
        eod_token = self._vars.get_tokenizer().eod if any(masks.values()) else None
        make = partial(GPTDataset, seq_length=args.seq_length, seed=args.seed, eod_token=eod_token, **masks)
        train, valid, test = (lists.blend(part, make) for part in PARTS)
        if train is None:
            raise ConfigError(f"the split {args.split!r} gives training no share.")
        sets = valid.sources if valid and args.multiple_validation_sets else valid
        return Plan(train, batch, f"{self.steps(batch)} steps", valid=sets, test=test)
