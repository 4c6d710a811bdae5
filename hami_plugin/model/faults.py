"""What is wrong with a device, and what would put it right."""

import enum
from dataclasses import dataclass


class Remedy(enum.Enum):
    """The least drastic step that ends a fault. The members stand in rising order of cost."""

    NONE = "none"
    RESTART_POD = "restart-pod"
    RESET = "reset"
    REBOOT = "reboot"
    SERVICE = "service"

    @property
    def advice(self) -> str:
        """Returns the remedy as an instruction to the operator."""
        return _ADVICE[self]


_ADVICE = {
    Remedy.NONE: "it returns to service by itself once the cause has gone",
    Remedy.RESTART_POD: "restart its pods",
    Remedy.RESET: "reset the device",
    Remedy.REBOOT: "reboot the node",
    Remedy.SERVICE: "have the device serviced or replaced",
}


@dataclass(frozen=True)
class Fault:
    """Why a device is out of service. As text it is its evidence."""

    evidence: str
    remedy: Remedy
    # False when the device itself has shown nothing wrong: our CLI calls fail, the driver is away, or a setting is in
    # the way. Such a fault closes the device to new pods, and is no ground for disturbing the pods that it has.
    from_device: bool = True

    def __str__(self) -> str:
        return self.evidence


def worst(*faults: Fault | None) -> Fault | None:
    """Returns the fault whose remedy is the most drastic, and the first of them in a tie."""
    found = [fault for fault in faults if fault]
    return max(found, key=lambda fault: (fault.from_device, list(Remedy).index(fault.remedy)), default=None)
