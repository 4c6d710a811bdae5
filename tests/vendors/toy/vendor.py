"""Its CLI, `toy-smi list`, prints one line a device: index, serial number, MiB and state."""

from dataclasses import replace
from types import MappingProxyType

from hami_plugin.config.flags import whole
from hami_plugin.errors import ParseError
from hami_plugin.host.system import Tool
from hami_plugin.model.allocation import ContainerEdits, Use
from hami_plugin.model.devices import Device, Inventory, Resource
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.vendors.api import PciMatch, Vendor
from hami_plugin.vendors.filters import read_filter
from hami_plugin.vendors.rules import RULES_KEY, read_rules
from tests.vendors.toy import scheduling

TOOL = Tool("toy-smi")


def parse_listing(text):
    try:
        rows = [line.split() for line in text.splitlines()]
        return {serial: (int(index), int(memory), state) for index, serial, memory, state in rows}
    except ValueError:
        raise ParseError("toy-smi printed no list of devices") from None


class Toy(Vendor):
    name = "toy"
    pci = PciMatch("0x70e1", "device", ("0x0001",))
    scheduler_keys = MappingProxyType({"hami": scheduling.hami_keys})

    def __init__(self, context, facts):
        super().__init__(context, facts)
        self._known = dict(facts.get("devices", {}))
        self._model = facts.get("model", "Toy")

    def facts(self):
        return {"devices": self._known, "model": self._model}

    def configure(self, config):
        self._shares = config.pick("shares", whole(1, 16), 2, config.shared("toy").section("toy"))
        entries = config.entries("nodeconfig", ["filterdevices", RULES_KEY])
        self.device_rules = read_rules(config, entries, usual_resources=["example.com/toy"])
        self.device_filter = read_filter(config, entries)

    async def probe(self, reloaded):
        listed = parse_listing(await self.host.output(TOOL, "list"))
        self._known = {serial: (index, memory, "gone") for serial, (index, memory, _) in self._known.items()} | listed
        await self.context.queries.ask("model", "the model is unknown", self._read_model)
        return self.devices()

    async def _read_model(self):
        self._model = (await self.host.output(TOOL, "model")).strip()

    def devices(self):
        return [
            Device(
                self.name,
                serial,
                index,
                self._model,
                0,
                memory,
                fault=None if state == "ok" else Fault(f"it is {state}", Remedy.RESET),
            )
            for serial, (index, memory, state) in self._known.items()
        ]

    def inventory(self, devices, in_use):
        devices = tuple(
            device
            if device.hidden
            else replace(device, shares=device.policy.shares(self._shares), offered_memory_mib=device.memory_mib)
            for device in devices
        )
        offered = tuple(device for device in devices if device.shares)
        resource = Resource(self.name, "example.com/toy", "Toy", offered, self.context.capabilities.scheduled)
        return Inventory(self.name, devices, (resource,) if offered else ())

    async def container_edits(self, request, pods):
        return ContainerEdits(env={"TOY": ",".join(f"{share.device}:{share.memory_mib}" for share in request.shares)})

    async def usage(self, allocations):
        """An optional ability: every toy container uses half of its share."""
        return [Use(allocation, 0, memory_bytes=allocation.shares[0].memory_mib << 19) for allocation in allocations]
