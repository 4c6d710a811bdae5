"""Mistakes in a pod's spec that keep it from every node, however much is free."""

import difflib
from collections.abc import Collection, Iterable, Sequence

from hami_plugin.diagnostics import fitting
from hami_plugin.diagnostics.constraints import Constraints
from hami_plugin.diagnostics.filters import CHECK_PLUGIN
from hami_plugin.diagnostics.fitting import Request
from hami_plugin.diagnostics.pools import KUBERNETES, Pools, sizing_names
from hami_plugin.diagnostics.reasons import Reason, names
from hami_plugin.diagnostics.report import Register
from hami_plugin.diagnostics.schemes import Scheme
from hami_plugin.model.pods import Pod
from hami_plugin.model.scheduling import Family
from hami_plugin.text import printable

_MIB = 1 << 20
_MOST_MIB = 16_000_000  # no device has 15 TiB, and nobody asks for less than 16 MB


def memory_in_bytes(pod: Pod, families: Iterable[Family]) -> Reason | None:
    """Explains device memory that was written with a suffix, such as 8Gi, where a plain number of MiB is meant."""
    factors = {family.memory_resource: family.memory_factor for family in families}
    for container in pod.containers:
        for name, amount in container.limits.items():
            if name in factors and amount >= _MOST_MIB:
                message = (
                    f"its container {container.name} asks for {amount} of {name}; that resource counts MiB, "
                    "and a suffix such as Gi or Mi turns the amount into bytes"
                )
                plain = -(-amount // (_MIB * factors[name]))
                return Reason("MemoryInBytes", message, f"write `{name}: {plain}`, with no suffix")
    return None


def gated(constraints: Constraints) -> Reason:
    message = f"no scheduler looks at it while it has the scheduling gate {printable(names(constraints.gates), 200)}"
    return Reason("SchedulingGated", message, "ask the controller that set the gate, such as a job queue, why it waits")


def wrong_scheduler(scheduler: str, constraints: Constraints, resource: str, needed: Scheme) -> Reason:
    """Explains a pod that waits for a scheduler which cannot hand out its devices."""
    is_default = scheduler == KUBERNETES.usual_name
    message = f"it waits for {'the default scheduler' if is_default else scheduler}, which cannot share {resource}"
    if is_default and constraints.privileged and needed.rules.has_webhook:
        message += f", because the webhook skips a privileged container, which {constraints.privileged[0]} is"
        remedy = "remove `privileged: true`; a privileged container sees every device, so no share can hold for it"
        return Reason("PrivilegedContainer", message, remedy)
    not_checked = ("whether the default scheduler has been given an extender",) if is_default else ()
    return Reason("WebhookMissed", message, needed.bypass_hint, not_checked=not_checked)


def not_offered(resource: str, pools: Pools, read_names: Collection[str] = ()) -> Reason:
    """Explains a resource that no node offers, or that every node offers as 0.

    `read_names` are those that the pod's scheduler reads although no node offers them.
    """
    if nodes := pools.allocatable.get(resource):
        message = f"every node that has {resource} offers 0 of it: {names(nodes)}"
        return Reason("NoSuchResource", message, f"{CHECK_PLUGIN}, and whether it now offers them under another name")
    families = pools.families.values()
    sizes = {name for family in families for name in sizing_names(family)}
    counts = {name for family in families for name in (family.resource, family.whole_resource)}
    usable = sorted({*pools.offered, *pools.registers, *read_names} - {resource})
    offered = f"the nodes offer {names(sorted({*pools.offered, *pools.registers}), 8) or 'no devices'}"
    if resource in sizes:
        remedy = "only a scheduler that shares devices reads that name; remove it, or give the pod to such a scheduler"
    elif resource in counts:
        remedy = f"{CHECK_PLUGIN}, or correct the name; {offered}"
    elif similar := difflib.get_close_matches(resource, usable, 1, 0.8):
        remedy = f"correct the name, perhaps to {similar[0]}; {offered}"
    else:
        remedy = f"correct the name, or install the plugin that serves it; {offered}"
    return Reason("NoSuchResource", f"no node offers {printable(resource, 320)}", remedy)


def partial_on_several(register: Register, requests: Sequence[Request], annotations: dict[str, str]) -> Reason | None:
    """Explains a container that asks for a part of each of several devices that are cut by templates."""
    for request in requests:
        if fitting.is_partial_on_several(register, request, annotations):
            message = f"it asks for {request.memory} MiB on each of {request.devices} devices, which must be whole"
            return Reason(
                "InvalidRequest", message, f"ask for one device, or leave out {register.family.memory_resource}"
            )
    return None
