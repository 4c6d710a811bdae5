"""Reads the kernel's KFD topology in sysfs, which needs no ROCm program on the node."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from hami_plugin.errors import NotFound, ParseError
from hami_plugin.host.system import Host
from hami_plugin.model.devices import MIB
from hami_plugin.text import integer

ROOT = "/sys/class/kfd/kfd"
NODES = f"{ROOT}/topology/nodes"
_XGMI = 11  # the type of a link
_REQUIRED = ("simd_per_cu", "location_id", "drm_render_minor")


class Node(NamedTuple):
    """One node of the topology that can compute: a whole card, or one partition of a card."""

    number: int  # ROCm's runtime counts GPUs in this order
    kfd_id: int
    domain: int
    location: int  # the PCI bus, device and function; a partition has its number in place of the function
    render_minor: int
    unique_id: int  # 0 where the card has none
    device_id: int
    gfx_version: int
    simds: int
    compute_units: int
    hive: int
    memory_mib: int | None

    @property
    def function(self) -> int:
        return self.location & 7

    def address(self, function: int) -> str:
        return f"{self.domain:04x}:{self.location >> 8 & 0xFF:02x}:{self.location >> 3 & 0x1F:02x}.{function}"


class Topology(NamedTuple):
    """The GPU nodes, and the numbers of the nodes that could not be read."""

    nodes: tuple[Node, ...] = ()
    unreadable: tuple[int, ...] = ()


def parse_properties(text: str) -> dict[str, int]:
    """Parses a file that has one name and one decimal number on each line."""
    return {name: int(value) for name, value in re.findall(r"^([a-z0-9_]+) ([0-9]{1,20})$", text, re.MULTILINE)}


def parse_node(number: int, text: str) -> Node | None:
    """Parses a node's properties, and returns None for a CPU. Raises ParseError.

    Old APUs have CPU cores in the node of their GPU, so only the count of SIMD units tells the two apart.
    """
    properties = parse_properties(text)
    if properties.get("simd_count") == 0:
        return None
    if missing := [name for name in ("simd_count", *_REQUIRED) if name not in properties]:
        raise ParseError(f"node {number} of the KFD topology has no {missing[0]}")
    if not 0 < properties["simd_per_cu"] <= properties["simd_count"] <= 1 << 16:
        raise ParseError(f"node {number} of the KFD topology has an impossible number of compute units")
    return Node(
        number=number,
        kfd_id=0,
        domain=properties.get("domain", 0),
        location=properties["location_id"],
        render_minor=properties["drm_render_minor"],
        unique_id=properties.get("unique_id", 0),
        device_id=properties.get("device_id", 0),
        gfx_version=properties.get("gfx_target_version", 0),
        simds=properties["simd_count"],
        compute_units=properties["simd_count"] // properties["simd_per_cu"],
        hive=properties.get("hive_id", 0),
        memory_mib=None,
    )


def numbered(names: Iterable[str]) -> list[int]:
    """Returns the names that are numbers, in rising order."""
    return sorted(number for number in map(integer, names) if number is not None)


def node_numbers(host: Host) -> list[int]:
    """Lists the topology's nodes. Raises NotFound if the driver is not loaded."""
    if numbers := numbered(host.list(NODES)):
        return numbers
    raise NotFound(f"the amdgpu driver is not loaded ({NODES} is missing or empty)")


def read_topology(host: Host) -> Topology:
    """Reads every node. A GPU's files are closed to a process whose device cgroup does not allow that GPU."""
    nodes = []
    unreadable = []
    for number in node_numbers(host):
        try:
            node = parse_node(number, host.read(f"{NODES}/{number}/properties") or "")
        except ParseError:
            unreadable.append(number)
            continue
        if node:
            bank = parse_properties(host.read(f"{NODES}/{number}/mem_banks/0/properties") or "")
            kfd_id = integer(host.read(f"{NODES}/{number}/gpu_id")) or 0
            nodes.append(node._replace(kfd_id=kfd_id, memory_mib=bank.get("size_in_bytes", 0) // MIB or None))
    return Topology(tuple(nodes), tuple(unreadable))


def xgmi_peers(host: Host, node: Node) -> set[int]:
    """Returns the numbers of the nodes that an XGMI link joins directly to this one."""
    folder = f"{NODES}/{node.number}/io_links"
    links = (parse_properties(host.read(f"{folder}/{number}/properties") or "") for number in host.list(folder))
    return {link["node_to"] for link in links if link.get("type") == _XGMI and "node_to" in link}
