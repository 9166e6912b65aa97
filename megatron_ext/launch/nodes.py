"""Where this node stands in its job: from flags, or from what Slurm or Kubeflow put into the environment."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.errors import ConfigError, whole


@dataclass(frozen=True)
class Nodes:
    count: int = 1
    rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29500

    @property
    def store_port(self) -> int:
        """For the ranks, where torchrun keeps the master port to itself."""
        return self.master_port + 1

    @property
    def peers_port(self) -> int:
        return self.master_port + 2


def _number(environment: Mapping[str, str], *names: str) -> int | None:
    name = next((name for name in names if environment.get(name)), None)
    if name and not environment[name].isdigit():
        raise ConfigError(f"{name} must be a whole number, not {environment[name]!r}.")
    return int(environment[name]) if name else None


def find_nodes(
    count: int | None, rank: int | None, addr: str | None, port: int | None, environment: Mapping[str, str]
) -> Nodes:
    """Flags first; then Kubeflow's PET_* variables, an srun step, and the WORLD_SIZE and RANK of a PyTorchJob's pod."""
    if "LOCAL_RANK" in environment and "TORCHELASTIC_RUN_ID" in environment:
        raise ConfigError(
            "this process is a rank of torchrun already. Run `launch` once on each node, in torchrun's place."
        )
    in_step = "SLURM_STEP_NUM_NODES" in environment
    if count is None:
        count = _number(environment, "PET_NNODES", "SLURM_STEP_NUM_NODES", "WORLD_SIZE")
    count = whole("--nnodes", 1 if count is None else count)
    if (
        in_step
        and (_number(environment, "SLURM_STEP_NUM_TASKS") or 0) > count > 0
        and rank is None
        and count == _number(environment, "SLURM_STEP_NUM_NODES")
    ):
        raise ConfigError(
            "srun started several tasks on a node, and `launch` starts the ranks. Use --ntasks-per-node 1."
        )
    if count == 1:
        if rank:
            raise ConfigError(f"--node-rank is {rank}, and the job has one node. Give --nnodes.")
        return Nodes()
    if rank is None:
        rank = _number(environment, "PET_NODE_RANK", *(["SLURM_NODEID"] if in_step else []), "NODE_RANK", "RANK")
    if rank is None or not 0 <= rank < count:
        raise ConfigError(f"a job of {count} nodes needs a --node-rank from 0 to {count - 1}; got {rank}.")
    addr = addr or environment.get("PET_MASTER_ADDR") or environment.get("MASTER_ADDR")
    if not addr and not in_step:
        raise ConfigError(f"a job of {count} nodes needs --master-addr, the address of node 0.")
    if port is None:
        port = _number(environment, "PET_MASTER_PORT", "MASTER_PORT")
    if port is None:  # three ports below the ephemeral range for each job, as jobs may share a node
        job = _number(environment, "SLURM_JOB_ID")
        port = Nodes.master_port if job is None else 20000 + 3 * (job % 3000)
    return Nodes(count, rank, addr or _first_slurm_node(environment), checked_port(port))


def checked_port(port: int) -> int:
    if not 0 < port <= 65533:
        raise ConfigError(f"--master-port must be from 1 to 65533, not {port}.")
    return port


def _first_slurm_node(environment: Mapping[str, str]) -> str:
    hosts = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST", "")
    if not shutil.which("scontrol"):  # in a container
        first = hosts.partition(",")[0]
        stem, bracket, numbers = first.partition("[")
        return stem + numbers.partition("-")[0].replace("]", "") if bracket else first

    def scontrol(*words: str) -> list[str]:
        return subprocess.run(["scontrol", "show", *words], capture_output=True, text=True, check=False).stdout.split()

    if not (names := scontrol("hostnames", hosts)):
        raise ConfigError(f"scontrol cannot list the nodes {hosts!r}. Give --master-addr.")
    addresses = [word.partition("=")[2] for word in scontrol("node", names[0]) if word.startswith("NodeAddr=")]
    return (addresses or names)[0]


def route_to(nodes: Nodes) -> tuple[str | None, str | None]:
    """This node's address and interface on the way to node 0. Connecting a UDP socket sends nothing.

    gloo would otherwise advertise whatever the host name resolves to, which is often the loopback address.
    """
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((nodes.master_addr, nodes.master_port))
        except OSError:
            return None, None  # a pod's name may not resolve yet, and torchrun waits for it
        address, addresses = probe.getsockname()[0], {}
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # SIOCGIFADDR
                addresses[name] = socket.inet_ntoa(
                    fcntl.ioctl(probe, 0x8915, struct.pack("256s", name.encode()))[20:24]
                )
    if not address.startswith("127."):
        return address, next((name for name, its in addresses.items() if its == address), None)
    if nodes.master_addr.startswith(("127.", "localhost")):
        return address, "lo"
    # This is node 0, whose own name resolves to loopback, as on Debian. The others come in by its default route.
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines())
    interface = next((route[0] for route in routes if route[1] == "00000000" and route[0] in addresses), "lo")
    return addresses[interface], interface


def gpu_count() -> int:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([device for device in visible.split(",") if device.strip() not in ("", "-1")])
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())
