"""Answers PreStartContainer, which the kubelet calls each time before it starts a container.

The kubelet calls Allocate once for a pod's whole life, and reuses the answer for every restart. After a reboot or a
driver reload the device numbers in it may be another card's. A refusal here ends no pod: the kubelet asks again.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

from hami_plugin import clock
from hami_plugin.errors import Refusal
from hami_plugin.frontends.device_plugin.allocations import CheckpointAllocations
from hami_plugin.frontends.device_plugin.forced_env import ForcedEnv, forced_values
from hami_plugin.model.allocation import Allocation, AllocationRequest, ContainerEdits
from hami_plugin.node import environment
from hami_plugin.node.core import NodeCore
from hami_plugin.text import printable
from hami_plugin.vendors.api import ProtectsShares

log = logging.getLogger(__name__)

_PROBE_SECONDS = 20  # the kubelet hangs up after 30
_PODS_SECONDS = 2  # an API outage must not keep running pods from restarting


class StartCheck:
    """Lets a container start only while its stored edits still lead to its own share."""

    def __init__(self, core: NodeCore, allocations: CheckpointAllocations, forced_env: ForcedEnv) -> None:
        self._core = core
        self._cluster = core.cluster
        self._allocations = allocations
        self._forced_env = forced_env

    async def check(self, resource: str, ids: Sequence[str]) -> None:
        """Raises Refusal if a container that has these ids must not start."""
        runner = self._core.runners[self._core.state.resources[resource].vendor]
        await runner.until_ready(clock.now() + _PROBE_SECONDS)
        if not self._cluster.pods.synced:
            await self._cluster.pods.changed(_PODS_SECONDS)
        for allocation, edits in self._allocations.using(self._core.state.resources, resource, ids):
            self._forced_env.write_spec(edits)
            try:
                await self._check(allocation, edits)
            except Refusal as refusal:
                pod = allocation.pod
                subject = f"container {allocation.container_name} of {pod.key}" if pod else "a container"
                remedy = "" if "create the pod again" in str(refusal) else "; create the pod again"
                message = printable(f"hami-plugin does not let {subject} start: {refusal}{remedy}", 1000)
                log.warning("%s", message)
                raise Refusal(message) from None

    async def _check(self, allocation: Allocation, edits: ContainerEdits) -> None:
        resource = self._core.state.resources[allocation.resource]
        devices = tuple(filter(None, (resource.find(share.device) for share in allocation.shares)))
        if not devices or len(devices) < len(allocation.shares):
            return  # its assignment cannot be read or its card is now hidden, so there is nothing to compare with
        vendor = self._core.runners[allocation.vendor].vendor
        if not isinstance(vendor, ProtectsShares):
            return
        # The variables that the edits force are safe whatever the pod says.
        users = [allocation.container] if allocation.container else []
        forced = forced_values(edits)
        users = [replace(user, env={**user.env, **forced}) for user in users]
        request = AllocationRequest(
            resource=resource, shares=allocation.shares, devices=devices, folder=allocation.folder, users=tuple(users)
        )
        await vendor.check_restart(request, edits)
        environment.values_to_force(vendor.protected_variables(request, edits), edits, users, can_force=False)
