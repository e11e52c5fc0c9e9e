"""Where the ranks meet: torchrun's flags for several machines, or a private port on this one."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

import psutil

from safedist._runtime.environment import LOOPBACK, use_interface, use_loopback
from safedist.errors import SafedistError


@dataclass(frozen=True)
class Cluster:
    nnodes: str = "1"
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    local_addr: str | None = None
    rdzv_backend: str | None = None
    rdzv_endpoint: str | None = None
    rdzv_id: str | None = None
    rdzv_conf: str | None = None
    max_restarts: int = 0

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[1-9]\d*(:[1-9]\d*)?", self.nnodes) or self._nodes[0] > self._nodes[-1]:
            raise SafedistError(f"--nnodes must be a number of machines, or MIN:MAX, not {self.nnodes!r}.")
        if self.rdzv_backend in (None, "static") and self._nodes[0] != self._nodes[-1]:
            raise SafedistError(f"--nnodes {self.nnodes} needs --rdzv-backend c10d and --rdzv-endpoint HOST:PORT.")
        if (self.node_rank or 0) >= self._nodes[-1]:
            raise SafedistError(f"--node-rank is {self.node_rank}, but it counts from 0 and --nnodes is {self.nnodes}.")
        if self.has_other_machines and not (self.master_addr or self.rdzv_endpoint or self.master_port):
            raise SafedistError(
                f"--nnodes {self.nnodes} needs a place to meet. Add --rdzv-backend c10d --rdzv-endpoint HOST:PORT, or "
                "--master-addr HOST and each machine's --node-rank."
            )

    @property
    def _nodes(self) -> list[int]:
        return [int(number) for number in self.nnodes.split(":")]

    @property
    def has_other_machines(self) -> bool:
        return self._nodes[-1] > 1

    @property
    def may_restart(self) -> bool:
        return self.max_restarts > 0 or self._nodes[0] != self._nodes[-1]

    @property
    def address(self) -> str:
        return self.rdzv_endpoint or f"{self.master_addr or LOOPBACK}:{self.master_port or 29500}"

    def _with_own_address(self) -> "Cluster":
        """Uses the network that leads to the meeting place. torch goes by the host name, which often means loopback."""
        host, _, port = self.address.partition(":")
        own = _address_towards(self.local_addr or host)
        if own is None:
            return self
        for interface, addresses in psutil.net_if_addrs().items():
            if any(entry.address == own for entry in addresses):
                use_interface(interface)
        settings = [self.rdzv_conf] if self.rdzv_conf else []
        if self.rdzv_backend == "c10d" and "is_host" not in str(self.rdzv_conf) and _can_host(host, port or "29400"):
            settings.append("is_host=true")
        return replace(self, local_addr=self.local_addr or own, rdzv_conf=",".join(settings) or None)

    @contextmanager
    def torchrun_flags(self) -> Iterator[list[str]]:
        """The flags, valid while the context is open. A job on one machine cannot be reached from another."""
        # torchrun takes a flag's default from PET_FLAG. With these, the supervisor could not tell its ranks apart.
        for name in ("PET_VIRTUAL_LOCAL_RANK", "PET_STANDALONE"):
            os.environ.pop(name, None)
        if self.has_other_machines:
            # The agents' store outlives a restart. This gives each attempt a new one.
            os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
            # Only the static back end reads --master-addr. With c10d, each machine would wait by itself.
            given = asdict(self._with_own_address()) | {"rdzv_endpoint": self.address}
            yield [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None]
            return
        from safedist._runtime.rendezvous import host_on_loopback

        if (nodes := os.environ.get("PET_NNODES", "1")) not in ("1", "1:1"):
            raise SafedistError(
                f"PET_NNODES is {nodes}, so this job was meant for several machines. Give --nnodes and the place to "
                "meet as flags: safedist does not take them from torchrun's variables."
            )
        use_loopback()
        # torchrun's own store would listen on every interface. It shares this one, which already holds its port.
        store = host_on_loopback()
        meeting = ["--rdzv-backend=static", f"--rdzv-endpoint={LOOPBACK}:{store.port}", "--node-rank=0"]
        yield [*meeting, f"--max-restarts={self.max_restarts}"]


def _address_towards(host: str) -> str | None:
    """This machine's IPv4 address on the way to the host, if other machines can use it too."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            # This only looks up the route. Nothing is sent.
            probe.connect((host, 9))
            own = probe.getsockname()[0]
    except OSError:
        return None
    return None if own.startswith("127.") and host not in ("localhost", LOOPBACK) else own


def _can_host(host: str, port: str) -> bool:
    # On loopback all launchers could, and torch settles which does.
    if host in ("localhost", LOOPBACK):
        return False
    try:
        socket.create_server((host, int(port))).close()
    except socket.gaierror:
        # Kubernetes publishes a pod's name only some time after the pod has started.
        return host.partition(".")[0] == socket.gethostname().partition(".")[0]
    except (OSError, ValueError, OverflowError):
        return False
    return True
