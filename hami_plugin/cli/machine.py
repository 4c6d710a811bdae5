"""What the commands that look at this machine have in common."""

import asyncio
import contextlib
import re
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hami_plugin.config import options
from hami_plugin.config.flags import Flags, Option, listed, text
from hami_plugin.errors import ConfigError
from hami_plugin.host.state import StateDirectory
from hami_plugin.host.system import Host
from hami_plugin.kube.kubelet.checkpoint import CheckpointReader
from hami_plugin.kube.kubelet.folders import plugin_folder
from hami_plugin.model.allocation import IdsInUse
from hami_plugin.model.devices import Device, Inventory, Resource
from hami_plugin.model.problems import Problem
from hami_plugin.node.configured import ConfiguredVendor, remembered_node, wanted_vendors
from hami_plugin.node.problems import absences
from hami_plugin.schedulers import registry
from hami_plugin.simulation.machine import Machine, SimulatedHost
from hami_plugin.text import excerpt
from hami_plugin.vendors.api import Vendor
from hami_plugin.vendors.registry import VENDORS, chosen_scheduler

OPTIONS: tuple[Option[Any], ...] = (
    *options.OF_A_NODE,
    registry.SCHEDULER,
    *(option for vendor in VENDORS.values() for option in vendor.options),
)


def _label(value: object) -> tuple[str, str | None]:
    """Reads `KEY=VALUE`, or `KEY-` for a label to leave out."""
    match = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9._/-]*)(?:=([A-Za-z0-9._-]*)|-)", text(value))
    if not match:
        raise ValueError("KEY=VALUE, or KEY- to remove a label")
    return match[1], match[2]


NODE_LABELS: Option[tuple[tuple[str, str | None], ...]] = Option(
    "node-labels",
    listed(_label),
    (),
    "labels to assume on the node; they are added to those that the daemon last saw on this machine, and `KEY-` "
    "removes one of those; can be repeated",
    placeholder="KEY=VALUE,...",
    repeatable=True,
)


def node_name(flags: Flags) -> str:
    if not flags[options.NODE_NAME]:
        raise ConfigError("this node's name is not known; set --node-name or $NODE_NAME")
    return flags[options.NODE_NAME]


@contextlib.contextmanager
def open_host(flags: Flags, keep: bool = False) -> Iterator[Host]:
    """Yields the real or the simulated host. With `keep`, a simulated one stays in the state directory for later."""
    root = flags[options.HOST_ROOT]
    timeout = flags[options.COMMAND_TIMEOUT]
    simulated = flags[options.SIMULATE]
    if not root.is_dir():
        raise ConfigError(f"--host-root {root} is not a folder; mount the host's root there")
    if not simulated:
        yield Host(root, timeout)
        return
    kept = flags[options.STATE_DIR] / "simulated"
    with contextlib.suppress(ConfigError):
        keep = keep or Machine(kept).read().get("profile") == simulated
    if "/" in simulated:
        yield SimulatedHost(Machine(Path(simulated)), root, timeout)
    elif keep:
        yield SimulatedHost(Machine.create(kept, simulated), root, timeout)
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield SimulatedHost(Machine.create(Path(folder), simulated), root, timeout)


def configured(flags: Flags, host: Host, remembering: bool = True) -> list[ConfiguredVendor]:
    """Returns the vendors as the daemon would set them up, from its stored state but without writing to it."""
    folder = flags[options.STATE_DIR] if remembering else Path("/dev/null")
    state = StateDirectory(folder, host.identity(), read_only=True)
    name = flags[options.NODE_NAME] or socket.gethostname()
    found = wanted_vendors(flags, host, state, chosen_scheduler(flags).capabilities, name)
    seen, _ = remembered_node(state)
    labels = {key: value for key, value in (dict(seen) | dict(flags[NODE_LABELS])).items() if value is not None}
    for vendor in found:
        vendor.reconfigure(labels)
    return found


def remembered(flags: Flags, device_id: str) -> tuple[Vendor, Device]:
    """Finds a device among those that the daemon has stored. Raises ConfigError."""
    with open_host(flags) as host:
        for tracker in (vendor.tracker for vendor in configured(flags, host)):
            for device in tracker.inventory(IdsInUse()).devices:
                if device_id in (device.id, *device.aliases):
                    return tracker.vendor, device
    remedy = "take the id from `discover -o wide`, and check --state-dir"
    raise ConfigError(f"the daemon knows no device {excerpt(device_id)}; {remedy}")


class Survey(NamedTuple):
    """What one probe of every vendor found."""

    inventories: dict[str, Inventory]
    problems: list[Problem]

    @property
    def devices(self) -> list[Device]:
        by_vendor = (sorted(found.devices, key=lambda device: device.index) for found in self.inventories.values())
        return [device for devices in by_vendor for device in devices]

    @property
    def resources(self) -> list[Resource]:
        return [resource for found in self.inventories.values() for resource in found.resources]

    @property
    def offers_nothing(self) -> bool:
        return not any(sum(resource.counts()) for resource in self.resources)

    @property
    def config_errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.code == "ConfigInvalid"]


def survey(flags: Flags, vendors: list[ConfiguredVendor], remembering: bool = True) -> Survey:
    async def scan() -> None:
        await asyncio.gather(*(vendor.tracker.probe() for vendor in vendors))

    asyncio.run(scan())
    checkpoint = CheckpointReader(plugin_folder(flags)).read() if remembering else None
    entries = checkpoint.entries.values() if checkpoint else ()
    in_use = IdsInUse(frozenset(unit_id for entry in entries for unit_id in entry.ids))
    inventories = {vendor.name: vendor.inventory(in_use) for vendor in vendors}
    problems = [problem for found in inventories.values() for problem in found.problems]
    return Survey(inventories, problems + absences(inventories, bool(flags[options.VENDORS])))
