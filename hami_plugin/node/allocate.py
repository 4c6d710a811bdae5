"""The one way from a request for devices to the edits that a container gets. Both front ends call it."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

from hami_plugin import clock
from hami_plugin.errors import Conflict, Refusal, TemporaryConflict
from hami_plugin.model.allocation import AllocationRequest, ContainerEdits
from hami_plugin.node import checks, cores, environment
from hami_plugin.node.core import NodeCore
from hami_plugin.vendors.api import ChoosesCores, ProtectsShares, Vendor

_STATUS_LAG = 1.0  # the kubelet frees a finished pod's ids a moment before the API shows it finished
_RETRY_SECONDS = 0.25
_RELIST_SECONDS = 1.0

Allocated = Sequence[tuple[AllocationRequest, ContainerEdits]]


async def allocate(
    core: NodeCore,
    vendor_name: str,
    *,
    make_requests: Callable[[], Sequence[AllocationRequest]],
    record: Callable[[Allocated], None],
    deadline: float,
    lock: Callable[[], AbstractAsyncContextManager[None]] = contextlib.nullcontext,
) -> Allocated:
    """Checks a call's requests, has the vendor make their edits, and records them in the ledger. Raises Refusal.

    The front end translates the call with `make_requests` and stores the result with `record`. Both run inside `lock`,
    so no two calls are judged against the same ledger. A conflict is waited out until the deadline if it is temporary,
    and otherwise until a list of the pods that is younger than the conflict still shows it.
    """
    runner = core.runners[vendor_name]
    pods = core.cluster.pods
    confirm_after = None
    while True:
        await runner.until_ready(deadline)
        try:
            async with lock():
                requests = make_requests()
                allocations = core.ledger.allocations(vendor_name)
                if isinstance(runner.vendor, ChoosesCores):
                    requests = [cores.with_cores(runner.vendor, request, allocations) for request in requests]
                for request in requests:
                    checks.check_devices(request)
                checks.check_capacity(requests, allocations)
                allocated = [(request, await _edits(core, runner.vendor, request)) for request in requests]
                record(allocated)
                return allocated
        except Conflict as conflict:
            lag = 0 if runner.vendor.context.capabilities.scheduled else _STATUS_LAG
            confirm_after = confirm_after or clock.now() + lag
            is_temporary = isinstance(conflict, TemporaryConflict)
            if clock.now() >= deadline or (pods.listed_at >= confirm_after and not is_temporary):
                raise
        if is_temporary and clock.now() - pods.listed_at < _RELIST_SECONDS:
            await pods.changed(_RETRY_SECONDS)
        else:
            await pods.news(min(deadline, clock.now() + _RELIST_SECONDS))


async def _edits(core: NodeCore, vendor: Vendor, request: AllocationRequest) -> ContainerEdits:
    """Asks the vendor for a request's edits, and keeps the containers' own variables from widening them."""
    edits = await vendor.container_edits(request, core.ledger)
    runtime = core.cluster.node.container_runtime if core.cluster.node else ""
    if edits.refusal_without_cdi and not environment.runtime_reads_cdi(core.host, runtime):
        raise Refusal(edits.refusal_without_cdi)
    if isinstance(vendor, ProtectsShares) and any(user.env or user.has_env_from for user in request.users):
        uses_cdi = vendor.context.capabilities.requires_cdi or bool(edits.cdi_devices)
        can_force = uses_cdi or environment.runtime_reads_cdi(core.host, runtime)
        variables = vendor.protected_variables(request, edits)
        edits.forced_env = environment.values_to_force(variables, edits, request.users, can_force)
    return edits
