"""What importing does, and how broken or old neighbours are met. Each case has a process of its own."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from megatron_ext import installs
from tests.helpers import ROOT, command

pytestmark = pytest.mark.slow


def python(script, **files):
    for name, text in files.items():
        (path := Path("site", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    environment = {**os.environ, "PYTHONPATH": "site", installs.CPU_VARIABLE: "0"}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120)


def test_importing_loads_no_torch_and_using_names_patches_nothing():
    script = """
import sys, megatron_ext as mx
assert "torch" not in sys.modules
import torch, megatron.core.optimizer.distrib_optimizer as optimizer
import megatron.core.pipeline_parallel.p2p_communication as p2p
owners = (torch, torch.cuda, torch.Tensor, torch.distributed, optimizer.DistributedOptimizer, p2p)
before = [dict(vars(owner)) for owner in owners]
for name in set(mx.__all__) - {"DataModule"}:
    getattr(mx, name)
print([name for owner, old in zip(owners, before) for name in old if vars(owner)[name] is not old[name]])
"""
    result = python(script)
    assert result.stdout == "[]\n", result.stderr


def test_apexs_getters_agree_with_megatrons():
    """The stand-in keeps to what Apex 25.09 does with its global: three getters and a two-argument update."""
    utils = """
_GLOBAL_NUM_MICROBATCHES_CALCULATOR = None
def state():
    it = _GLOBAL_NUM_MICROBATCHES_CALCULATOR
    return it.get(), it.get_current_global_batch_size(), it.micro_batch_size
def update(consumed):
    _GLOBAL_NUM_MICROBATCHES_CALCULATOR.update(consumed, True)
"""
    script = """
import megatron_ext as mx
mx.register_microbatch_calculator(mx.BatchSchedule.from_flags(32, [8, 8, 96]), 2, 2)
from apex.transformer.pipeline_parallel import utils
from megatron.core import num_microbatches_calculator as megatron
utils.update(32)
print(megatron.get_num_microbatches())
megatron.update_num_microbatches(64)
print(utils.state())
"""
    files = {
        "apex/__init__.py": "",
        "apex/multi_tensor_apply/__init__.py": "",
        "apex/transformer/pipeline_parallel/utils.py": utils,
    }
    result = python(script, **files)
    assert result.stdout == "4\n(6, 24, 2)\n", result.stderr


def test_doctor_explains_a_bare_transformer_engine_and_the_wrong_apex():
    files = {"transformer_engine/__init__.py": "raise RuntimeError('no library')", "apex/__init__.py": ""}
    files["transformer_engine-2.21.0.dist-info/METADATA"] = "Name: transformer_engine\nVersion: 2.21.0\n"
    result = python("import sys; from megatron_ext.cli import main; sys.exit(main(['doctor']))", **files)
    assert result.returncode == 1 and "without its compiled parts" in result.stdout and "not NVIDIA's" in result.stdout


def test_a_transformer_engine_that_does_not_import_leaves_the_local_back_end():
    files = {"transformer_engine/__init__.py": "raise OSError('undefined symbol: cublasLtNew')"}
    script = """
import megatron_ext as mx
from megatron_ext.cli import main
from megatron_ext.mcore.runtime import backend
print("status", main(["doctor"]))
world = mx.initialize(mx.Layout(), cpu=True)
sizes = dict(vocab_size=8, max_position_embeddings=8, num_layers=1, hidden_size=8, num_attention_heads=1)
print("Logged:", backend.describe_model(mx.build_gpt(world, **sizes)))
mx.build_gpt(world, **sizes, backend="te")
"""
    result = python(script, **files)
    assert "status 1" in result.stdout and "Run `megatron-ext doctor`" not in result.stdout
    assert "back end local" in (logged := result.stdout.split("Logged:")[1]) and "cublasLtNew" in logged
    assert all(each in result.stderr.splitlines()[-1] for each in ("ConfigError", "cublasLtNew", "pip install"))


def test_apex_without_its_extensions_is_named_before_its_optimizer_raises():
    """The stand-in does what Apex's Python-only build does: it imports, and its optimizers refuse to be made."""
    optimizers = """
class FusedAdam:
    def __init__(self, *args, **kwargs):
        raise RuntimeError("apex.optimizers.FusedAdam requires cuda extensions")
FusedSGD = FusedAdam
"""
    files = {"apex/__init__.py": "", "apex/multi_tensor_apply/__init__.py": "", "apex/optimizers.py": optimizers}
    script = """
import megatron_ext as mx
from megatron_ext.cli import main
print("status", main(["doctor"]))
from megatron_ext.mcore.runtime import cpu, groups
groups._use_gpu = lambda: cpu.enable() or cpu.CPU  # only a job on GPUs meets Apex
sizes = dict(vocab_size=8, max_position_embeddings=8, num_layers=1, hidden_size=8, num_attention_heads=1)
mx.build_optimizer(mx.build_gpt(mx.initialize(mx.Layout()), **sizes), lr=1)
"""
    result = python(script, **files)
    assert result.stdout.count("Problem: Apex is installed without") == 1 and "status 1" in result.stdout
    assert "Warning: Apex is installed without" in result.stderr, result.stderr
    assert "ConfigError: Apex is installed without" in result.stderr, result.stderr


def test_a_containers_torch_and_triton_satisfy_us():
    """NVIDIA's has a pre-release of torch, and its triton is the distribution pytorch-triton."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = {each.name: each for each in map(Requirement, project["dependencies"])}
    assert required["torch"].specifier.contains("2.9.0a0+145a3a7", prereleases=True)
    assert [Requirement(each).extras for each in project["optional-dependencies"]["te"]] == [{"pytorch"}]
    result = python("import sys; sys.modules['triton'] = None; import megatron_ext as mx; mx.Trainer, mx.build_gpt")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("container", [{}, {"NVIDIA_PYTORCH_VERSION": "25.06"}])
def test_the_install_brings_triton_for_megatron_unless_a_container_has_its_own(container):
    for name in ("pyproject.toml", "setup.py", "README.md", "megatron_ext/__init__.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes((ROOT / name).read_bytes())
    build = "from setuptools import build_meta; build_meta.prepare_metadata_for_build_wheel('.')"
    outside = {name: value for name, value in os.environ.items() if name != "NVIDIA_PYTORCH_VERSION"}
    subprocess.run([sys.executable, "-c", build], env=outside | container, check=True, capture_output=True)
    metadata = next(Path().glob("*.dist-info/METADATA")).read_text()
    assert "Requires-Dist: torch" in metadata and ("Requires-Dist: triton" in metadata) != bool(container)


def test_doctor_on_a_sound_install():
    status, output = command("doctor")
    assert status == 0 and "back end local" in output and "shared_adam_step" in output
