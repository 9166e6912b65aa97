"""The torchrun command of one node."""

import os
import shlex
import sys
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from megatron_ext.installs import CPU_VARIABLE
from megatron_ext.launch.network import Route, nccl_interface_is_configured, route_to_master
from megatron_ext.launch.nodes import Nodes

RECIPE = "pretrain"
"""In place of a script: the built-in recipe."""

EVALUATE = "evaluate"
"""In place of a script: that command, for a model that needs several ranks."""

NODE_VARIABLE = "MEGATRON_EXT_NODE"
"""Holds "NODE_RANK MASTER_ADDR PORT" for the ranks, where torchrun's own values will not do."""

Mode: TypeAlias = Literal["script", "stock-megatron", "stock-instant"]
"""How a rank runs the script: as it is, adapted and on its own datasets, or adapted and on ours."""

_MEETING_SECONDS = 900  # for the last node to start, as when it has an image to pull


@dataclass(frozen=True)
class Command:
    """A command line, and the variables that it gets on top of the launcher's. As a string, it is one for a shell."""

    environment: dict[str, str]
    words: list[str]

    def __str__(self) -> str:
        assignments = [f"{name}={value}" for name, value in self.environment.items()]
        return shlex.join(["env", *assignments, *self.words])


@dataclass(frozen=True)
class LaunchConfig:
    """What one node runs.

    Attributes:
        script: A path, or `RECIPE`.
        arguments: The script's arguments.
        nproc: The ranks on this node.
        cpu: Whether they are CPU ranks.
        nodes: This node's place in the job.
        max_restarts: How often the job is restarted after a crash.
        mode: How each rank runs the script.
    """

    script: str
    arguments: list[str]
    nproc: int
    cpu: bool = False
    nodes: Nodes = field(default_factory=Nodes)
    max_restarts: int = 0
    mode: Mode = "script"

    def command(self) -> Command:
        """The torchrun command that starts this node's ranks."""
        route = route_to_master(self.nodes)
        words = [sys.executable, "-m", "torch.distributed.run"]
        words += [f"--nnodes={self.nodes.count}", f"--nproc-per-node={self.nproc}"]
        words += [f"--max-restarts={self.max_restarts}", *self._rendezvous_flags(route)]
        words += ["--module", "--", "megatron_ext.cli.rank", self.mode]
        words += [word.replace("$", "$$") for word in (self.script, *self.arguments)]  # torchrun expands $ templates
        defaults = {name: value for name, value in self._default_variables(route).items() if name not in os.environ}
        return Command(defaults | self._fixed_variables(), words)

    @property
    def _uses_c10d(self) -> bool:
        """Of torchrun's ways for several nodes to meet, only c10d restarts reliably, or numbers the nodes itself."""
        return self.nodes.count > 1 and (self.max_restarts > 0 or not self.nodes.numbered)

    def _rendezvous_flags(self, route: Route) -> list[str]:
        nodes = self.nodes
        if nodes.count == 1:
            return ["--standalone", "--local-addr=127.0.0.1"]
        if not self._uses_c10d:
            return [
                f"--node-rank={nodes.rank}",
                f"--master-addr={nodes.master_addr}",
                f"--master-port={nodes.master_port}",
            ]
        settings = f"read_timeout={_MEETING_SECONDS},join_timeout={_MEETING_SECONDS}"  # it would wait one minute
        if nodes.numbered:
            settings += f",is_host={int(nodes.rank == 0)}"  # given only an address, no node sees itself as the host
        flags = [
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={nodes.master_addr}:{nodes.master_port}",
            f"--rdzv-id=job-{nodes.master_port}",
            f"--rdzv-conf={settings}",
        ]
        if route.address:
            flags.append(f"--local-addr={route.address}")
        return flags

    def _default_variables(self, route: Route) -> dict[str, str]:
        """The variables that we set unless the user has."""
        variables = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        if route.interface:
            variables["GLOO_SOCKET_IFNAME"] = route.interface
        if not any("fsdp" in argument for argument in self.arguments):  # Megatron's FSDP forbids it
            variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        if not self.cpu:
            variables["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
            if route.interface and self.nodes.count > 1 and not nccl_interface_is_configured():
                variables["NCCL_SOCKET_IFNAME"] = "=" + route.interface  # without the "=", NCCL takes it as a prefix
        return variables

    def _fixed_variables(self) -> dict[str, str]:
        """The variables that we set in any case."""
        variables: dict[str, str] = {}
        if self.cpu:
            variables |= {CPU_VARIABLE: "1", "CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1"}
        variables["PET_SIGNALS_TO_HANDLE"] = "SIGHUP,SIGQUIT"  # stop signals are for the ranks, which take their time
        if self.max_restarts:
            # With a store that outlives them, restarted ranks read their dead peers' addresses from it.
            variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        if self._uses_c10d and self.nodes.numbered:
            # c10d numbers the nodes as it likes, so each rank is told the user's numbering.
            variables[NODE_VARIABLE] = f"{self.nodes.rank} {self.nodes.master_addr} {self.nodes.store_port}"
        return variables
