"""A fourth vendor, written to the first release's docs/adding-a-vendor.md and to nothing newer. Leave it as it is.

Its CLI prints one line a device: index, serial number, MiB and state.
"""

from hami_plugin.config.flags import whole
from hami_plugin.errors import ParseError
from hami_plugin.host.system import Tool
from hami_plugin.model.devices import ContainerEdits, Device, Inventory, Resource, SchedulerCapabilities
from hami_plugin.schedulers import hami, registers
from hami_plugin.schedulers.api import SchedulerKeys
from hami_plugin.vendors.api import PciMatch, Vendor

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

    def recall(self, facts):
        self.devices = dict(facts.get("devices", {}))
        self.model = facts.get("model", "Toy")

    def facts(self):
        return {"devices": self.devices, "model": self.model}

    def forget(self, device_id):
        self.devices.pop(device_id, None)

    def configure(self, config):
        self.shares = config.pick("shares", whole(1, 16), 2, config.shared("toy").section("toy"))

    async def probe(self):
        listed = parse_listing(await self.host.output(TOOL, "list"))
        self.devices |= {serial: [index, memory] for serial, (index, memory, _) in listed.items()}
        await self.read_detail("model", "the model is unknown", self.read_model)
        states = {serial: listed[serial][2] if serial in listed else "gone" for serial in self.devices}
        return {serial: None if state == "ok" else f"it is {state}" for serial, state in states.items()}

    async def read_model(self):
        self.model = (await self.host.output(TOOL, "model")).strip()

    def describe(self, held):
        devices = tuple(
            Device(
                self.name,
                serial,
                index,
                self.model,
                self.shares,
                memory,
                fault=self.health.fault(serial),
                offered_memory_mib=memory,
            )
            for serial, (index, memory) in self.devices.items()
        )
        resource = Resource(self.name, "example.com/toy", "Toy", devices, self.context.capabilities.scheduled)
        return Inventory(self.name, devices, (resource,) if devices else ())

    async def grant(self, claim, tenants):
        return ContainerEdits(env={"TOY": ",".join(f"{share.device}:{share.memory_mib}" for share in claim.shares)})


ROW = SchedulerKeys(
    capabilities=SchedulerCapabilities(scheduled=True),
    domain="hami.io",
    register="hami.io/node-register-{word}",
    encode=lambda resource: registers.encode_json(
        hami.registered(device, resource.word) for device in resource.devices
    ),
    decode=registers.decode_json,
    allocated="hami.io/{word}-devices-allocated",
    to_allocate="hami.io/{word}-devices-to-allocate",
    handshake="hami.io/node-handshake-{word}",
    lock=hami.LOCK,
)
