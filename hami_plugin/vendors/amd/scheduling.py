"""The annotations through which HAMi 2.10 and later schedule shares of AMD GPUs."""

import re
from dataclasses import replace

from hami_plugin.config.flags import Flags
from hami_plugin.model.devices import Device, Resource
from hami_plugin.schedulers import hami, registers
from hami_plugin.schedulers.api import SchedulerKeys
from hami_plugin.schedulers.placing import Placing
from hami_plugin.schedulers.registers import Registered
from hami_plugin.vendors.amd.config import RESOURCE, WORD
from hami_plugin.vendors.amd.inventory import UNITS_PER_GROUP


def _entry(device: Device) -> Registered:
    """Returns a device's entry. The scheduler skips a type without `amd`, and copies it into the assignment."""
    model = re.sub(r"[,:;]", " ", device.model)
    custom = {"pciBDF": device.bus_id, "cuPerWGP": int(device.traits[UNITS_PER_GROUP])}
    return replace(hami.registered(device, model if WORD in model.upper() else f"{WORD} {model}"), custom=custom)


def _register(resource: Resource) -> str:
    return registers.encode_json(map(_entry, resource.devices))


def hami_keys(flags: Flags) -> SchedulerKeys:
    return SchedulerKeys(
        capabilities=hami.CAPABILITIES,
        domain=hami.DOMAIN,
        register="hami.io/node-amd-register",
        encode=_register,
        decode=registers.decode_json,
        allocated="hami.io/amd-devices-allocated",
        to_allocate="hami.io/amd-devices-to-allocate",
        lock=hami.LOCK,
        word=WORD,
        resource=RESOURCE,
        placing=Placing(
            ids="amd.com/use-gpu-uuid",
            not_ids="amd.com/nouse-gpu-uuid",
            types="amd.com/use-gputype",
            not_types="amd.com/nouse-gputype",
        ),
    )
