"""A job in which one file operation fails, for each of its file operations in turn."""

import builtins
import errno
import io
import os
import random
import shutil
import sys
from pathlib import Path

import pytest

import megatron_ext as mx
from megatron_ext.errors import Error
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.runfolder.manifest import Manifest
from megatron_ext.testing import run_on_ranks
from tests.helpers import column, random_documents, write_corpus
from tests.train.support import make_trainer, run_to_end

AUDITED = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.listdir", "os.scandir", "os.truncate"}


class Faults:
    """Counts this process's operations on the files under one folder, and makes one of them fail."""

    def __init__(self, folder):
        self.folder = str(folder)
        self.seen = None
        self.failing = None
        self.code = errno.EIO
        sys.addaudithook(self._audit)
        for name in ("fsync", "pread", "preadv", "pwrite"):
            setattr(os, name, self._by_descriptor(name, getattr(os, name)))
        builtins.open = io.open = self._opener(io.open)

    def arm(self, failing=None, code=errno.EIO):
        self.seen, self.failing, self.code = [], failing, code

    def disarm(self):
        seen, self.seen = self.seen, None
        return seen

    def _happen(self, operation, path, named):
        """As from the system, the error has a file name only if the call was given one."""
        if self.seen is None or not path.startswith(self.folder) or (operation, path) in self.seen[-2:]:
            return
        self.seen.append((operation, path))
        if len(self.seen) - 1 == self.failing:
            raise OSError(self.code, os.strerror(self.code), *([path] if named else []))

    def _audit(self, event, arguments):
        if event not in AUDITED or not isinstance(arguments[0], str | os.PathLike):
            return
        if event == "os.remove" and arguments[1] != -1:  # rmtree empties an open folder, which is what it reports
            self._happen(f"{event} {arguments[0]} from", os.readlink(f"/proc/self/fd/{arguments[1]}"), named=False)
        else:
            self._happen(event, os.path.abspath(arguments[0]), named=True)

    def _by_descriptor(self, name, real):
        def call(descriptor, *arguments):
            self._happen(name, os.readlink(f"/proc/self/fd/{descriptor}"), named=False)
            return real(descriptor, *arguments)

        return call

    def _opener(self, real):
        def open_(path, *arguments, **options):
            file = real(path, *arguments, **options)
            if self.seen is not None and not isinstance(path, int):
                raw = getattr(getattr(file, "buffer", file), "raw", file)
                for name in ("write", "readinto", "readall"):
                    setattr(raw, name, self._method(name, os.path.abspath(path), getattr(raw, name)))
            return file

        return open_

    def _method(self, name, path, real):
        def call(*arguments):
            self._happen(name, path, named=False)
            return real(*arguments)

        return call


def newest_step():
    """Of the published checkpoints, all of which must be whole."""
    found = RunFolder("run").checkpoints_by_step()
    for path in found.values():
        for name, record in Manifest.read(path).files.items():
            record.check(path / name)
    return max(found)


def strike_everywhere(folder):
    world = mx.initialize(mx.Layout(micro_batch_size=4))
    options = {"world": world, "mode": "pread", "sets": {"valid": "held_out"}, "eval_interval": 1}
    options |= {"save_interval": 1, "keep_checkpoints": 1}

    def job(**more):
        run_to_end(make_trainer("web", 2, **options, **more))

    def outcome():
        return column("run"), column("run", "valid_loss")

    def job_with_fault(*fault):
        shutil.rmtree("run")
        shutil.copytree("begun", "run")
        faults.arm(*fault)
        try:
            job()
        except (Error, OSError) as error:
            return str(error), faults.disarm()
        return None, faults.disarm()

    job()
    unbroken = outcome()
    job(directory="begun", exit_interval=1)
    faults = Faults(folder)
    _, operations = job_with_fault()
    rng = random.Random(0)
    problems = []
    for number in range(len(operations)):
        message, seen = job_with_fault(number, rng.choice([errno.EIO, errno.ENOSPC, errno.EACCES]))
        operation, path = seen[number]
        if message is not None and path not in message:
            problems.append(f"{operation} {path}: the message is {message!r}")
        published = ("os.rename", f"{folder}/run/checkpoints/step_00000002.partial") in seen[:number]
        if newest_step() < 1 + published or list(Path("run/checkpoints").glob("*.damaged")):
            problems.append(f"{operation} {path}: a checkpoint is lost")
        job()
        if outcome() != unbroken:
            problems.append(f"{operation} {path}: the rerun gives {outcome()}")
    return {operation for operation, _ in operations}, problems


@pytest.mark.slow
def test_a_fault_at_any_file_operation_is_named_and_loses_nothing(tmp_path):
    write_corpus("web", random_documents(30))
    write_corpus("held_out", random_documents(30, seed=1))
    ((kinds, problems),) = run_on_ranks(strike_everywhere, 1, tmp_path, timeout=900)
    assert kinds >= {"open", "write", "readall", "fsync", "os.rename", "os.mkdir", "os.listdir", "os.rmdir"}
    assert not problems, "\n".join(problems)
