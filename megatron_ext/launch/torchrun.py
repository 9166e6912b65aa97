"""The torchrun command of one node."""

import os
import shlex
import sys
from dataclasses import dataclass, field

from megatron_ext.installs import CPU_VARIABLE
from megatron_ext.launch.nodes import Nodes, route_to

NODE_VARIABLE = "MEGATRON_EXT_NODE"


@dataclass(frozen=True)
class Command:
    environment: dict[str, str]  # on top of the launcher's own
    words: list[str]

    def __str__(self) -> str:
        return shlex.join(["env", *(f"{name}={value}" for name, value in self.environment.items()), *self.words])


@dataclass(frozen=True)
class Job:
    script: str  # a path, or "pretrain"
    arguments: list[str]
    nproc: int
    cpu: bool = False
    nodes: Nodes = field(default_factory=Nodes)
    max_restarts: int = 0
    stock: str | None = None  # "megatron" or "instant": adapt a stock script, and whose sample order it gets

    def command(self) -> Command:
        nodes, (address, interface) = self.nodes, route_to(self.nodes)
        defaults = {
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
            **({"GLOO_SOCKET_IFNAME": interface} if interface else {}),
        }
        if not any("fsdp" in argument for argument in self.arguments):  # Megatron's FSDP forbids it
            defaults["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        if not self.cpu:
            defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
            defaults |= {"NCCL_SOCKET_IFNAME": "=" + interface} if interface and nodes.count > 1 else {}
        environment = {name: value for name, value in defaults.items() if name not in os.environ}
        environment |= {CPU_VARIABLE: "1", "CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1"} if self.cpu else {}
        environment["PET_SIGNALS_TO_HANDLE"] = "SIGHUP,SIGQUIT"  # stop signals are for the ranks, which take their time
        options = [f"--nnodes={nodes.count}", f"--nproc-per-node={self.nproc}", f"--max-restarts={self.max_restarts}"]
        if self.max_restarts:
            # With a store that outlives them, restarted ranks read their dead peers' addresses from it.
            environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        if nodes.count == 1:
            options += ["--standalone", "--local-addr=127.0.0.1"]
        elif not self.max_restarts:
            options += [
                f"--node-rank={nodes.rank}",
                f"--master-addr={nodes.master_addr}",
                f"--master-port={nodes.master_port}",
            ]
        else:
            # Only c10d restarts reliably. It numbers the nodes as it likes, so each rank is told the user's numbering.
            options += ["--rdzv-backend=c10d", f"--rdzv-endpoint={nodes.master_addr}:{nodes.master_port}"]
            options += [f"--rdzv-id=job-{nodes.master_port}", f"--rdzv-conf=is_host={int(nodes.rank == 0)}"]
            options += [f"--local-addr={address}"] if address else []
            environment[NODE_VARIABLE] = f"{nodes.rank} {nodes.master_addr} {nodes.store_port}"
        words = [word.replace("$", "$$") for word in (self.script, *self.arguments)]  # torchrun expands $ templates
        start = ["--module", "--", "megatron_ext.cli.rank", f"stock-{self.stock}" if self.stock else "script"]
        return Command(environment, [sys.executable, "-m", "torch.distributed.run", *options, *start, *words])
