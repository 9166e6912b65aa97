"""The Slurm options that `launch` and `preprocess` share."""

from dataclasses import dataclass
from pathlib import Path

from megatron_ext.errors import ConfigError
from megatron_ext.launch.mounts import JobPaths, mounts_for
from megatron_ext.launch.slurm import Allocation
from megatron_ext.options import Options, PositiveInt, option


@dataclass(frozen=True, kw_only=True)
class SlurmOptions(Options):
    """What to ask of Slurm. All options need `slurm`, which `check_combinations` enforces."""

    slurm: bool = option(False, "write a batch script and submit it")
    time: str | None = option(None, "the job's time limit, such as 4:00:00", metavar="LIMIT", needs="slurm")
    partition: str | None = option(None, "the partition to run in", metavar="NAME", needs="slurm")
    account: str | None = option(None, "the account to charge", metavar="NAME", needs="slurm")
    cpus_per_task: PositiveInt | None = option(None, "the CPUs to ask for on each node", metavar="N", needs="slurm")
    job_name: str | None = option(None, "the job's name in the queue", metavar="NAME", needs="slurm")
    container_image: str | None = option(None, "run in this image, through Pyxis", metavar="IMAGE", needs="slurm")
    container_mounts: str | None = option(
        None,
        "the folders that the container sees, separated by commas (default: those that the job names)",
        metavar="SOURCE:TARGET",
        needs="slurm",
    )
    sbatch: tuple[str, ...] = option(
        (),
        "any other option of sbatch, as in --sbatch qos=high; may be repeated",
        metavar="OPTION[=VALUE]",
        nargs=1,
        needs="slurm",
    )

    def allocation(self, name: str, logs: Path, paths: JobPaths) -> Allocation:
        """The allocation that these options ask for.

        Args:
            name: The job's name, unless `job_name` gives one.
            logs: The folder for the job's output and for a copy of its script.
            paths: What the job reads and writes, which a container must see.
        """
        directives: dict[str, str | None] = {"job-name": name}
        for key, value in self._named_directives().items():
            if value:
                directives[key] = str(value)
        for text in self.sbatch:
            key, equals, value = text.removeprefix("--").partition("=")
            directives[key] = value if equals else None
        if not self.container_image:
            if self.container_mounts:
                raise ConfigError("--container-mounts needs --container-image.")
            return Allocation(directives, logs)
        paths = JobPaths(paths.read, [*paths.written, logs])
        return Allocation(directives, logs, self.container_image, mounts_for(paths, self.container_mounts))

    def _named_directives(self) -> dict[str, str | int | None]:
        """The options of sbatch that have a flag of their own here."""
        return {
            "time": self.time,
            "partition": self.partition,
            "account": self.account,
            "cpus-per-task": self.cpus_per_task,
            "job-name": self.job_name,
        }
