"""Passes renamed cards through CDI where other pods get theirs through the RuntimeClass that HAMi's webhook adds.

The webhook takes a pod that asks for a renamed card for one without GPUs. That pod would start under the default
runtime, which ignores NVIDIA's variables, and have no driver.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from hami_plugin.errors import Refusal
from hami_plugin.host.system import Host
from hami_plugin.model.allocation import ContainerEdits
from hami_plugin.model.devices import Device
from hami_plugin.vendors import runtimes
from hami_plugin.vendors.nvidia import toolkit
from hami_plugin.vendors.nvidia.exposure import Exposure
from hami_plugin.vendors.nvidia.mig_devices import MigDevice


class CdiFallback:
    """Keeps a second way to expose cards, for pods without a RuntimeClass."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._exposure: Exposure | None = None

    def exposure(self, usual: Exposure, runtime_class: str, cards: Iterable[Device]) -> Exposure | None:
        """Returns the exposure for such a pod on these cards, or None where the usual one serves it too."""
        if usual.cdi or not runtime_class or not any(card.policy.resource_name for card in cards):
            return None
        if toolkit.RUNTIME in runtimes.read_config(self._host).default_program:
            return None
        delivery, location = usual.basis
        basis = replace(delivery, strategies=("cdi-cri",)), location
        if self._exposure is None or self._exposure.basis != basis:
            self._exposure = Exposure(self._host, *basis)
        return self._exposure


def fallback_edits(
    exposure: Exposure, runtime_class: str, cards: Sequence[Device], instances: Sequence[MigDevice | None]
) -> ContainerEdits:
    """Returns the edits of the fallback. Raises Refusal, with a remedy that the pod's owner can apply."""
    remedy = f"set runtimeClassName: {runtime_class} in its spec, since HAMi's webhook does not for a renamed card"
    try:
        edits = exposure.container_edits(cards, instances)
    except Refusal as refusal:
        raise Refusal(f"it names no RuntimeClass, and {refusal}; {remedy}") from None
    edits.refusal_without_cdi = f"it names no RuntimeClass, and the container runtime has no CDI; {remedy}"
    return edits
