"""Keeps the Node's labels and our own annotation current, which `inspect` and `cordon` go by."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hami_plugin import clock
from hami_plugin.errors import ApiError
from hami_plugin.kube.client import NodeClient
from hami_plugin.model import description
from hami_plugin.model.description import DeviceSummary, Metadata
from hami_plugin.model.devices import Device, Resource
from hami_plugin.vendors.dra import CORES, DraProfile

log = logging.getLogger(__name__)
_PAUSE = 0.2
_RETRY_SECONDS = 10


def described(
    devices: Iterable[Device], serving: Sequence[tuple[DraProfile, Resource]], sharing: bool
) -> list[DeviceSummary]:
    """Holders are left out: the claims name them, and the Node need not be written for each pod."""
    found = {device.id: description.basics(device) for device in devices}
    for driver, resource in serving:
        for device in (each for each in resource.devices if each.shares):
            is_shared = sharing and driver.is_shareable(device)
            found[device.id] = replace(
                description.basics(device),
                count=device.shares if is_shared else 1,
                resource=driver.device_class,
                published_as=str(driver.device_name(device)),
                model=device.model,
                memory=device.offered_memory_mib,
                cores=device.offered_cores if CORES in driver.capacities(device) else 0,
                sizes=tuple(each.memory_mib for each in device.slices if is_shared),
            )
    return list(found.values())


class Describer:
    """Compares the wish with the live Node whenever either changes."""

    def __init__(self, cluster: NodeClient) -> None:
        self._cluster = cluster
        self._wanted: Metadata = {}
        self._changed = asyncio.Event()
        cluster.nodes.listeners.append(self._changed.set)

    def want(self, wanted: Metadata) -> None:
        self._wanted = wanted
        self._changed.set()

    async def run(self) -> None:
        while True:
            await clock.wait(self._changed, None)
            if (node := self._cluster.node) and (changes := description.changes(node, self._wanted)):
                try:
                    await self._cluster.patch_node({"metadata": changes})
                    await asyncio.sleep(_PAUSE)  # so that a fight with another writer stays slow
                except ApiError as error:
                    log.info("the Node's labels cannot be written, and will be tried again: %s", error)
                    await asyncio.sleep(_RETRY_SECONDS)
                    self._changed.set()
