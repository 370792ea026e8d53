"""The list of machines, in the format of `mlx.launch`."""

import ipaddress
from pathlib import Path
from typing import Annotated, Literal

import psutil
from pydantic import BaseModel, Field, ValidationError

from ...errors import OptionError, first_problem
from ...store.files import read_json

THIS_MACHINE = "127.0.0.1"  # the one name that mlx.launch reaches without ssh


class Host(BaseModel, extra="forbid"):
    ssh: Annotated[str, Field(pattern=r"^[^\s-]\S*$")]
    ips: list[ipaddress.IPv4Address | ipaddress.IPv6Address] = []
    rdma: list[str | list[str] | None] = []

    @property
    def is_this_machine(self) -> bool:
        own = {a.address for addresses in psutil.net_if_addrs().values() for a in addresses}
        return self.ssh.lower() == "localhost" or own >= (set(map(str, self.ips)) or {self.ssh})


class Hostfile(BaseModel, extra="forbid"):
    hosts: Annotated[list[Host], Field(min_length=2, max_length=64)]
    backend: Literal["", "ring", "jaccl", "jaccl-ring"] = ""
    envs: list[str] = []

    def ranks_on(self, rank: int) -> int:
        """How many ranks share this one's machine, and so its memory."""
        return sum(host.ssh == self.hosts[rank].ssh for host in self.hosts)


def read(path: str) -> Hostfile:
    """Hosts that are this machine come back named `THIS_MACHINE`."""
    if not Path(path).is_file():
        raise OptionError(f"The hostfile {path} does not exist.")
    content = read_json(Path(path))
    try:
        found = Hostfile.model_validate(
            {"hosts": content} if isinstance(content, list) else content
        )
    except ValidationError as error:
        raise OptionError(f"{path} is no hostfile: {first_problem(error)}.") from None
    found.backend = found.backend or "ring"
    for host in found.hosts:
        if not host.ips and (found.backend == "ring" or host is found.hosts[0]):
            raise OptionError(f'In {path}, {host.ssh} needs its address: "ips": ["..."].')
        if host.is_this_machine:
            host.ssh = THIS_MACHINE
    return found
