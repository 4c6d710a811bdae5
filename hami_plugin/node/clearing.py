"""Carries out `clear-fault NODE DEVICE`, which asks through an annotation of the Node."""

import asyncio
import logging
from collections.abc import Callable

from hami_plugin import clock
from hami_plugin.errors import ApiError
from hami_plugin.kube.client import NodeClient
from hami_plugin.model.description import CLEAR_FAULT
from hami_plugin.model.devices import Device
from hami_plugin.node.store import Store

log = logging.getLogger(__name__)
_RETRY_SECONDS = 1


async def follow_requests(cluster: NodeClient, store: Store, clear: Callable[[Device], None]) -> None:
    """Calls `clear` for each requested device. The request is removed first, so that it never clears a later fault."""
    changed = asyncio.Event()
    cluster.nodes.listeners.append(changed.set)
    while True:
        request = cluster.node.annotations.get(CLEAR_FAULT) if cluster.node else None
        devices = {device.id: device for device in store.state.devices}
        try:
            if request in devices and await cluster.swap_annotation(CLEAR_FAULT, request, None):
                clear(devices[request])
        except ApiError as error:
            log.warning("the request to clear a fault cannot be taken yet: %s", error)
        await clock.wait(changed, _RETRY_SECONDS if request else None)
