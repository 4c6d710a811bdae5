"""Tracks one vendor's devices from probe to probe: their health, the operator's filter, and what is remembered."""

import logging
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hami_plugin.errors import CommandError, NotFound, ParseError
from hami_plugin.host.files import signature
from hami_plugin.model.allocation import IdsInUse
from hami_plugin.model.devices import Device, Inventory
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.model.policy import Policy
from hami_plugin.model.problems import Problem, unhealthy
from hami_plugin.node.health import Health
from hami_plugin.node.hiding import HiddenDevices
from hami_plugin.node.policy_changes import Occupancy, PolicyChanges
from hami_plugin.node.policy_rules import RuleMatcher
from hami_plugin.node.renaming import with_resource_names
from hami_plugin.node.upgrade import DriverUpgrade
from hami_plugin.vendors.api import Context, ForgetsDevices, Vendor, WatchesKernelLog

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Stored:
    """The schema of VENDOR.json. The facts have the vendor's own."""

    facts: dict[str, Any] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)  # by device id; earlier releases used the device's slot
    remedies: dict[str, Remedy] = field(default_factory=dict)  # of those faults; earlier releases stored none
    driver_load: int | None = None  # the one in which the facts were read
    upgrading: bool = False

    def remembered_faults(self) -> dict[str, Fault]:
        """Returns the stored faults. A reboot may have ended them, so none is the device's word until it is probed."""
        return {
            key: Fault(evidence, self.remedies.get(key, Remedy.NONE), from_device=False)
            for key, evidence in self.faults.items()
        }


class DeviceTracker:
    """Probes through a vendor, and gives each of its devices a steady health and the operator's policy."""

    def __init__(self, vendor_class: type[Vendor], context: Context, occupancy: Occupancy | None = None) -> None:
        self._name = vendor_class.name
        self._context = context
        self._file = context.state.file(self._name)
        stored = self._file.load_as(_Stored, _Stored())
        try:
            self.vendor = vendor_class(context, stored.facts)
        except ValueError as error:
            log.warning("what was remembered of %s has an unknown form and is dropped: %s", self._name, error)
            self.vendor = vendor_class(context, {})
        self.health = Health(stored.remembered_faults())
        self.upgrade = DriverUpgrade(self.vendor, stored.upgrading)
        self._hidden = HiddenDevices(context.state.file(f"{self._name}-pins"))
        self._rules = RuleMatcher(context.state.file(f"{self._name}-rule-pins"))
        self._changes = PolicyChanges(context.state.file(f"{self._name}-policies"), occupancy)
        self._probed_load = stored.driver_load
        self._failure: CommandError | ParseError | None = None
        self._driver_version = self._read_driver_version()
        self._on_bus: bool | None = None

    async def probe(self) -> None:
        """Asks the hardware once. A failure is kept for `inventory` to report."""
        self._take_requests()
        if self.upgrade.paused_by:
            return
        load = self._driver_load()
        try:
            devices = await self.vendor.probe(reloaded=self._probed_load not in (None, load))
        except (CommandError, ParseError) as error:
            self.upgrade.observe(answered=False)
            if not self.upgrade.under_way:
                self.health.miss(str(error))
            self._failure = error
            return
        self.upgrade.observe(answered=True)
        self.health.observe({device.id: device.fault for device in devices if not device.parent})
        self._probed_load = load
        self._driver_version = self._read_driver_version()
        self._failure = None

    async def retry_optional_query(self) -> None:
        if not self._failure and not self.upgrade.under_way:
            await self._context.queries.retry_one()

    def numbers_are_current(self) -> bool:
        """Tells whether the device numbers were read after the driver was last loaded."""
        return self._probed_load == self._driver_load()

    def inventory(self, in_use: IdsInUse) -> Inventory:
        """Returns the vendor's devices, resources and problems, and remembers the devices for the next start."""
        devices = self.vendor.devices()
        self.health.rename({device.slot: device.id for device in devices if device.slot})
        hidden, warnings = self._hidden.resolve(self.vendor.device_filter, devices)
        wanted, rule_warnings = self._rules.resolve(self.vendor.device_rules, devices)
        devices = [replace(device, hidden=not hidden.isdisjoint((device.id, device.parent))) for device in devices]
        devices = self._changes.apply(devices, wanted, Policy(mode=self.vendor.device_rules.usual_mode), in_use)
        found = self.vendor.inventory([self._with_state(device) for device in devices], in_use)
        if not self._context.capabilities.selects_by_attributes:
            found = with_resource_names(found)
        if found.devices or self._failure is None:
            self._save()
        if isinstance(self._failure, NotFound) and not found.devices and not self._has_hardware():
            return Inventory(self._name, absence=f"{self._failure}, and the PCI bus shows no such device")
        problems = [Problem("ConfigWarning", warning, self._name) for warning in (*warnings, *rule_warnings)]
        problems += self._waiting(found.devices)
        problems += self._probe_problems(found.devices)
        return replace(found, problems=(*found.problems, *problems), driver=self._driver_version)

    def _save(self) -> None:
        faults = self.health.faults
        stored = {
            "facts": self.vendor.facts(),
            "faults": {key: fault.evidence for key, fault in faults.items()},
            "remedies": {key: fault.remedy.value for key, fault in faults.items()},
            "driver_load": self._probed_load,
            "upgrading": self.upgrade.under_way,
        }
        self._file.save(stored)

    def _with_state(self, device: Device) -> Device:
        """Adds a device's fault and whether it is closed. A fixed partition has both from its card."""
        fault = self.health.fault(device.parent or device.id) or device.fault
        upgrading = self.upgrade.under_way
        if fault and upgrading:  # loading the new driver resets the device, so the fault is no ground for a repair
            fault = replace(fault, from_device=False)
        is_changing = bool(device.pending) and not fault  # a fault closes it too, and a cordon would stop its repair
        return replace(device, fault=fault, cordoned=upgrading or is_changing)

    def _waiting(self, devices: Sequence[Device]) -> list[Problem]:
        return [
            Problem(
                "PolicyChangePending",
                f"{device.id} (index {device.index}) changes from {device.policy} to {device.pending.policy} once "
                "it is empty, and takes no new pod until then; `kubectl hami inspect` shows what it waits for",
                self._name,
                device.id,
            )
            for device in devices
            if device.pending and not device.parent
        ]

    def _probe_problems(self, devices: Sequence[Device]) -> list[Problem]:
        problems = self.upgrade.problems()
        if self._failure and not problems:
            remedy = f"check that the {self._name} driver is installed and loaded, and that --host-root is its root"
            expected = bool(devices) or self._has_hardware()
            problems.append(Problem("DriverUnreachable", f"{self._failure}; {remedy}", self._name, blocking=expected))
        problems += [Problem("QueryFailed", message, self._name) for message in self._context.queries.messages]
        return problems + [
            unhealthy(self._name, device.id, device.fault, f"{device.id} (index {device.index})")
            for device in devices
            if device.fault
        ]

    def _take_requests(self) -> None:
        """Carries out what `cleanup --forget-device` and `clear-fault` have left in the state directory."""
        if isinstance(self.vendor, ForgetsDevices):
            for device_id in self._context.state.take_requests(self._name, "forget"):
                self.vendor.forget(device_id)
        if isinstance(self.vendor, WatchesKernelLog):
            for device_id in self._context.state.take_requests(self._name, "clear"):
                self.vendor.clear_fault(device_id)

    def _driver_load(self) -> int:
        """Returns a number that changes with each boot and each load of the driver. It runs no command."""
        host = self._context.host
        patterns = filter(None, (self.vendor.version_file, *self.vendor.driver_files))
        files = sorted(file for pattern in patterns for file in host.hardware_path("/").glob(pattern.lstrip("/")))
        return zlib.crc32(repr((host.boot_id(), list(map(signature, files)))).encode())

    def _read_driver_version(self) -> str:
        text = self._context.host.read(self.vendor.version_file) if self.vendor.version_file else None
        found = re.search(r"[0-9][\w.-]*", text or "", re.ASCII)
        return found[0] if found else ""

    def _has_hardware(self) -> bool:
        """Tells whether the PCI bus has a device of this vendor. The bus is read once."""
        if self._on_bus is None:
            host = self._context.host
            pci = self.vendor.pci
            folders = [f"/sys/bus/pci/devices/{name}" for name in host.list("/sys/bus/pci/devices")]
            self._on_bus = any(
                host.read(f"{folder}/vendor") == pci.vendor
                and (host.read(f"{folder}/{pci.attribute}") or "").startswith(pci.prefixes)
                for folder in folders
            )
        return self._on_bus
