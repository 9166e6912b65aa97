"""Where a run stands, and how that goes into a run folder and comes back."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_ext import installs
from megatron_ext.batch import BatchSchedule
from megatron_ext.errors import ConfigError, ResumeError
from megatron_ext.files import digest_of
from megatron_ext.mcore.checkpoint import tensors as checkpoint
from megatron_ext.mcore.model.chunks import STRETCHING, architecture
from megatron_ext.parallel import World
from megatron_ext.plan import Plan
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.runfolder.history import History
from megatron_ext.step.policy import StepPolicy
from megatron_ext.train import store
from megatron_ext.train.reporter import Reporter


@dataclass
class RunState:
    world: World
    chunks: list[Any]
    optimizers: Mapping[str, Any]
    policies: Mapping[str, StepPolicy]
    reporter: Reporter
    folder: RunFolder | None
    step: int = 0
    consumed_samples: int = 0
    saved_step: int | None = None
    next_lr: float | None = None  # as the checkpoint's run would have set it
    history: History | None = None

    def open(
        self,
        cleanup: ExitStack,
        plan: Plan,
        batch: BatchSchedule,
        settings: dict[str, Any],
        load: RunFolder | None,
        weights_only: bool,
        allow_change: bool,
    ) -> Plan:
        """Take the folder, resume if there is a checkpoint, and return the plan with its batches as they run."""
        world, folder = self.world, self.folder
        with world.together():
            description = plan.describe()
            if folder and world.rank == 0:
                cleanup.enter_context(folder.claim())
        world.check_same(
            {**installs.versions(), **_comparable(description), **architecture(self.chunks[0]), **settings}
        )
        if folder:
            store.check_shared(world, folder)
        found = folder and store.newest_whole(world, folder, self.reporter.warn)
        own = bool(found)
        elsewhere = load and not own and (not folder or load.path.resolve() != folder.path.resolve())
        if load and elsewhere and not (found := store.newest_whole(world, load, self.reporter.warn)):
            raise ResumeError(f"there is no checkpoint to load in {load.path}.")
        if found and weights_only and not own:
            self._load_weights(*found[:2])
            found = None
        self.history = History.begin(description, batch)
        if found:
            path, manifest, _ = found
            self.step, self.consumed_samples = manifest["step"], manifest["consumed_samples"]
            self.history = History(**manifest["history"]).continued(
                description, batch, self.consumed_samples, allow_change
            )
        plan = self.history.applied_to(plan)
        if self.step > plan.steps:
            raise ResumeError(
                f"the run is at step {self.step}, past the plan's last step, {plan.steps}. Make the plan longer."
            )
        world.layout.check_batch(plan.batch, world.data_size, self.consumed_samples)
        if found:
            self._load(path, manifest)
            self.saved_step = self.step if own else None
        with world.together():
            if folder and world.rank == 0:
                for damaged in found[2] if found and own else ():
                    folder.set_aside(damaged)
                folder.write_history(self.history)
        return plan

    def _check_model(self, path: Path, manifest: dict[str, Any], free: tuple[str, ...] = ()) -> None:
        for name, value in architecture(self.chunks[0]).items():
            if name not in free and manifest["model"].get(name, value) != value:
                raise ResumeError(
                    f"{path} holds a model with {name} {manifest['model'][name]}, and this one has {value}."
                )

    def _load_weights(self, path: Path, manifest: dict[str, Any]) -> None:
        self._check_model(path, manifest, STRETCHING)
        checkpoint.load(self.world, path, self.chunks, {}, {})
        for optimizer in self.optimizers.values():
            optimizer.reload_model_params()
        self.reporter.say(f"A new run begins with the weights of {path}")

    def _load(self, path: Path, manifest: dict[str, Any]) -> None:
        self._check_model(path, manifest)
        if manifest["optimizers"].keys() != self.optimizers.keys():
            raise ResumeError(
                f"{path} holds the optimizers {list(manifest['optimizers'])}, not {list(self.optimizers)}."
            )
        checkpoint.load(self.world, path, self.chunks, self.optimizers, manifest["optimizers"])
        for name, policy in self.policies.items():
            policy.load_state_dict(manifest["policies"][name])
        self.next_lr = manifest["next_lr"]
        self.reporter.say(f"Resumed from {path}: step {self.step}, {self.consumed_samples} samples")

    def save(self, next_lr: float, keep: int | None) -> None:
        if self.folder is None or self.history is None:
            raise ConfigError("saving needs a directory, and a run that has begun.")
        if self.saved_step == self.step:
            return
        fields = {
            "step": self.step,
            "consumed_samples": self.consumed_samples,
            "next_lr": next_lr,
            "history": asdict(self.history),
            "model": architecture(self.chunks[0]),
            "policies": {name: policy.state_dict() for name, policy in self.policies.items()},
            "layout": {**asdict(self.world.layout), "data": self.world.data_size},
            "versions": installs.versions(),
        }

        def write(partial: Path) -> dict[str, Any]:
            return {**fields, "optimizers": checkpoint.save(self.world, partial, self.chunks, self.optimizers)}

        self.reporter.sync()  # so that the log is never behind a checkpoint
        store.write_checkpoint(self.world, self.folder, self.step, write)
        self.saved_step = self.step
        if keep and self.world.rank == 0:
            self.folder.prune(keep)
        self.reporter.say(f"Saved {self.folder.checkpoint(self.step)}")


def _comparable(description: dict[str, Any]) -> dict[str, Any]:
    """The plan as flat facts, without what may differ between nodes: paths, and whether sidecars were copied."""
    facts = {"the batch schedule": digest_of(description["batch"]), "the plan's length": description["length"]}
    sets = {"train": description["data"], **description["valid"], **description["test"]}
    for split, data in sets.items():
        facts[f"the weights of {split}"] = digest_of(data.get("stages"))
        for number, source in enumerate(data.get("sources", [data])):
            for count, corpus in enumerate(source.get("corpora") or [source["corpus"]], number):
                facts[f"corpus {count} of {split}"] = [corpus["fingerprint"], corpus["documents"]]
            own = {key: value for key, value in source.items() if key not in ("name", "corpus", "corpora", "build")}
            facts[f"the settings of source {number} of {split}"] = own
    return facts
