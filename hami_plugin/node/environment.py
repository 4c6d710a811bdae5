"""Keeps a pod's own environment variables from widening its share.

From weakest to strongest, a variable comes from the image, the Allocate response, the pod's `envFrom`, the pod's `env`
and a CDI spec. So our value wins only through CDI, and without it a pod that sets such a variable must be refused.
"""

import re
from collections.abc import Iterable, Sequence

from hami_plugin.errors import Refusal
from hami_plugin.host.system import Host
from hami_plugin.model.allocation import ContainerEdits, ProtectedVariable
from hami_plugin.model.pods import UNKNOWN_VALUE, Container
from hami_plugin.text import excerpt
from hami_plugin.vendors import runtimes


def runtime_reads_cdi(host: Host, version: str) -> bool:
    """Tells whether the runtime that the Node reports applies CDI specs. One that does not ignores them silently."""
    if not (match := re.match(r"(containerd|cri-o)://v?([0-9]{1,3})\.([0-9]{1,3})", version)):
        return False
    release = int(match[2]), int(match[3])
    if match[1] == "cri-o":
        return release >= (1, 28)
    enabled = runtimes.read_config(host).enable_cdi
    return release >= (1, 7) and (release >= (2, 0) if enabled is None else enabled)


def _widens(variable: ProtectedVariable, value: str, edits: ContainerEdits) -> bool:
    is_known = value != UNKNOWN_VALUE and "$(" not in value
    return not is_known or not (value == edits.env.get(variable.name) or variable.is_harmless(value))


def values_to_force(
    variables: Iterable[ProtectedVariable], edits: ContainerEdits, containers: Sequence[Container], can_force: bool
) -> dict[str, str]:
    """Returns the values that must reach these containers through CDI. Raises Refusal where that cannot help."""
    forced = {}
    offending = {}
    for variable in variables:
        for container in containers:
            value = container.env.get(variable.name)
            widens = value is not None and _widens(variable, value, edits)
            hides = value is not None and value == variable.hiding_value
            may_be_imported = value is None and container.has_env_from
            if can_force and variable.safe_value is not None and (widens or hides or may_be_imported):
                forced[variable.name] = variable.safe_value
            elif hides:
                raise Refusal(
                    f"it has {variable.name}={value}, which would hide its devices; HAMi's webhook adds that under "
                    "overwriteEnv, so label the pod hami.io/webhook=ignore, or switch on CDI in the container runtime"
                )
            elif widens:
                offending[variable.name] = f"{variable.name} to {excerpt(value)}"
    if offending:
        raise Refusal(
            f"it sets {' and '.join(offending.values())}, which could take it outside its share; "
            f"remove {' and '.join(offending)} from the container's env and create the pod again"
        )
    return forced
