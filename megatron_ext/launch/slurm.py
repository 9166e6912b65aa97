"""Batch scripts for Slurm, and submitting them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.errors import ConfigError, whole
from megatron_ext.signals import FINISHED, REFUSED, STOPPED

UNSAVED = ".unsaved"  # `launch` leaves this among its logs if it ended without a checkpoint
_TRAINING = """\
logs={logs}
# The warning reaches `launch` on each node, which has the ranks save and then exits with {stopped}.
# This shell gets SIGTERM when the job is cancelled or pre-empted, and then Slurm alone decides on a requeue.
trap 'terminated=1' TERM
rm -f "$logs/$SLURM_JOB_ID/{unsaved}"

{srun} --kill-on-bad-exit=0 --wait=120 \\
    {launch} --log-dir "$logs/$SLURM_JOB_ID" \\
    {target} &
step=$!
wait $step
status=$?
if [ -n "$terminated" ]; then
    wait $step
    exit $?
fi

case $status in
    {finished} | {refused}) exit $status ;;  # finished, or refused for a reason that a retry would meet again
esac
if [ $status = {stopped} ] && [ ! -e "$logs/$SLURM_JOB_ID/{unsaved}" ]; then
    rm -f "$logs/$SLURM_JOB_ID.failures"
else  # a stop without a checkpoint counts as a failure, or the job could begin anew for ever
    echo "status $status" >> "$logs/$SLURM_JOB_ID.failures"
    if [ "$(wc -l < "$logs/$SLURM_JOB_ID.failures")" -gt {max_requeues} ]; then
        echo "Ended with status $status and no checkpoint, and {max_requeues} requeues are used up." >&2
        exit $status
    fi
fi
echo "Ended with status $status; queueing the job again."
scontrol requeue "$SLURM_JOB_ID"
exit $status
"""


@dataclass(frozen=True)
class Allocation:
    options: Mapping[str, str | None]  # for sbatch
    logs: Path
    container_image: str | None = None
    container_mounts: str | None = None

    def header(self, fixed: Mapping[str, str | None], defaults: Mapping[str, str | None]) -> str:
        if clash := fixed.keys() & self.options.keys():
            raise ConfigError(f"the batch script sets --{min(clash)} itself, so it cannot be given through --sbatch.")
        output = str(self.logs).replace("%", "%%") + ("/%A_%a.out" if "array" in fixed else "/%j.out")
        options = {"output": output, "open-mode": "append", **defaults, **self.options, **fixed}
        return (
            "#!/bin/bash\n"
            + "".join(_directive(*option) for option in options.items())
            + f"\ncd {shlex.quote(os.getcwd())} || exit 1\n"
        )

    def srun(self) -> str:
        if not self.container_image:
            if self.container_mounts:
                raise ConfigError("--container-mounts needs --container-image.")
            return "srun"
        mounts = self.container_mounts or f"{os.getcwd()}:{os.getcwd()}"
        options = {"image": self.container_image, "mounts": mounts, "workdir": os.getcwd()}
        return shlex.join(["srun", *(f"--container-{name}={value}" for name, value in options.items())])

    def megatron_ext(self, words: list[str]) -> str:
        return shlex.join(["python3" if self.container_image else sys.executable, "-m", "megatron_ext", *words])


def _directive(name: str, value: str | None) -> str:
    """sbatch reads these lines itself: it knows quotes and backslashes, and expands nothing."""
    if not re.fullmatch(r"[a-z][a-z-]*", name) or re.search(r"[\r\n]", value or ""):
        raise ConfigError(f"an sbatch option is a long name, or NAME=VALUE on one line; got {name!r} and {value!r}.")
    if value is None:
        return f"#SBATCH --{name}\n"
    quoted = value if re.fullmatch(r"[\w@%+=:,./-]+", value) else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={quoted}\n"


def training_script(
    allocation: Allocation, nodes: int, launch: list[str], target: list[str], warning_seconds: int, max_requeues: int
) -> str:
    fixed = {
        "nodes": str(nodes),
        "ntasks-per-node": "1",
        "signal": f"USR1@{whole('--warning-seconds', warning_seconds)}",
    }
    limit = _seconds(allocation.options.get("time") or "")
    if limit and limit <= warning_seconds:
        raise ConfigError(
            f"the warning comes {warning_seconds} s before a limit of {limit} s. Lower --warning-seconds."
        )
    # srun takes the CPUs of its task from this variable, and since Slurm 22.05 no longer from the allocation.
    cpus = '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK\n'
    body = _TRAINING.format(
        logs=shlex.quote(str(allocation.logs)),
        srun=allocation.srun(),
        launch=allocation.megatron_ext(launch),
        target=shlex.join(target),
        max_requeues=whole("--max-requeues", max_requeues, 0),
        finished=FINISHED,
        refused=REFUSED,
        stopped=STOPPED,
        unsaved=UNSAVED,
    )
    return allocation.header(fixed, {"requeue": None}) + cpus + body


def _seconds(limit: str) -> int | None:
    """Slurm's minutes, minutes:seconds or hours:minutes:seconds. None for a limit in days, or none."""
    if not re.fullmatch(r"\d+(:\d+){0,2}", limit):
        return None
    parts = [int(part) for part in limit.split(":")]
    hours, minutes, seconds = parts if len(parts) == 3 else [0, *parts, 0][:3]
    return 3600 * hours + 60 * minutes + seconds


def array_script(allocation: Allocation, shares: int, words: list[str]) -> str:
    header = allocation.header({"array": f"0-{shares - 1}", "nodes": "1", "ntasks": "1"}, {"requeue": None})
    return f'{header}{_in_place(allocation)}{allocation.megatron_ext(words)} --task "$SLURM_ARRAY_TASK_ID/{shares}"\n'


def join_script(allocation: Allocation, array_job: str, words: list[str]) -> str:
    fixed = {"dependency": f"afterok:{array_job}", "kill-on-invalid-dep": "yes", "nodes": "1", "ntasks": "1"}
    return f"{allocation.header(fixed, {})}{_in_place(allocation)}{allocation.megatron_ext(words)} --join\n"


def _in_place(allocation: Allocation) -> str:
    srun = allocation.srun()
    return "" if srun == "srun" else f'{srun} --cpus-per-task="$SLURM_CPUS_ON_NODE" '


def submit(script: str, allocation: Allocation) -> str:
    """Submit the script, keep a copy beside its log, and return the job's id."""
    if not shutil.which("sbatch"):
        raise ConfigError(
            "there is no sbatch on this machine. Submit from a login node, or see the script with --dry-run."
        )
    allocation.logs.mkdir(parents=True, exist_ok=True)
    result = subprocess.run(["sbatch", "--parsable"], input=os.fsencode(script), capture_output=True, check=False)
    job = result.stdout.decode().strip().partition(";")[0]
    if not job.isdigit():
        raise ConfigError(f"Slurm refused the job: {result.stderr.decode(errors='replace').strip()}")
    (allocation.logs / f"{job}.sbatch").write_bytes(os.fsencode(script))
    return job
