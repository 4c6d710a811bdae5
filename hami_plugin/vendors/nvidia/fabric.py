"""The NVSwitch fabric: its errors in the kernel log, and whether each card has registered with it."""

import re
from collections import defaultdict
from collections.abc import Mapping

from hami_plugin import clock
from hami_plugin.host.system import pci_address
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.model.problems import Problem, unhealthy
from hami_plugin.text import excerpt

STATE = "fabric.state"
STATUS = "fabric.status"
REGISTERING_SECONDS = 90  # it is normal for so long after a boot
_REGISTERING = "In Progress"
_CHECK = "check the nvidia-fabricmanager service on the host"
_FATAL_TO_ALL = {12020, 22003, 22011, *range(23001, 23018)}
_SXID = re.compile(r"nvidia-nvswitch[0-9]{1,3}: SXid \(PCI:([0-9A-Fa-f:.]{7,16})\): ([0-9]{1,5}), (Fatal|Non-fatal)\b")


class SwitchErrors:
    """The fatal SXids by the PCI address of their NVSwitch."""

    def __init__(self, held: Mapping[str, int]) -> None:
        self.held = dict(held)

    def take(self, message: str) -> None:
        """Takes in one line of the kernel log."""
        if match := _SXID.match(message):
            address, sxid = pci_address(match[1]), int(match[2])
            if sxid in _FATAL_TO_ALL:
                self.held[address] = sxid
            elif match[3] == "Fatal":
                self.held.setdefault(address, sxid)

    def fault_of_every_card(self) -> Fault | None:
        """Returns the fault that takes the whole fabric down. Any other SXid names a port, and so no card."""
        return next((_switch_fault(*error) for error in self.held.items() if error[1] in _FATAL_TO_ALL), None)

    def problems(self, vendor: str) -> list[Problem]:
        return [
            unhealthy(vendor, address, _switch_fault(address, sxid), "the fabric")
            for address, sxid in self.held.items()
        ]


def _switch_fault(address: str, sxid: int) -> Fault:
    evidence = f"the NVSwitch at {address} logged the fatal SXid {sxid}"
    if sxid in _FATAL_TO_ALL:
        return Fault(f"{evidence}, which stops the whole fabric; reboot the node", Remedy.REBOOT)
    advice = "reset the cards of the jobs that failed, then run `hami-plugin clear-fault` for any one of those cards"
    return Fault(f"{evidence}; {advice}", Remedy.RESET)


class Registration:
    """Follows each card's registration with the fabric, which CUDA waits for from the H100 on."""

    def __init__(self) -> None:
        self._rows: Mapping[str, Mapping[str, str | None]] = {}
        self._since: dict[str, float] = {}  # of the cards that are registering

    def observe(self, rows: Mapping[str, Mapping[str, str | None]]) -> None:
        self._rows = rows
        registering = [uuid for uuid, row in rows.items() if row.get(STATE) == _REGISTERING]
        self._since = {uuid: self._since.get(uuid, clock.now()) for uuid in registering}

    def fault(self, uuid: str) -> Fault | None:
        """Returns a fault once registering has taken too long. An earlier one would end pods at each boot."""
        if uuid not in self._since or clock.now() - self._since[uuid] < REGISTERING_SECONDS:
            return None
        evidence = f"its fabric state stays '{_REGISTERING}', so CUDA cannot start; {_CHECK}"
        return Fault(evidence, Remedy.NONE, from_device=False)

    def problems(self, vendor: str) -> list[Problem]:
        """Returns one problem for each way in which cards are not registered."""
        indexes = defaultdict(list)
        for row in self._rows.values():
            if trouble := _trouble(row.get(STATE), row.get(STATUS)):
                indexes[trouble].append(str(row["index"]))
        return [
            Problem("FabricNotReady", f"GPU {', '.join(cards)}: {trouble}; if this does not clear up, {_CHECK}", vendor)
            for trouble, cards in indexes.items()
        ]


def _trouble(state: str | None, status: str | None) -> str | None:
    if state == _REGISTERING:
        return f"the fabric state is '{state}', so CUDA cannot start yet"
    if state == "Not Started":  # healthy GB200s are reported to show it too, so it closes no card
        return f"the fabric state is '{state}', so jobs may find no NVLink peers"
    if state == "Completed" and status not in (None, "Success"):
        return f"registering with the fabric failed with {excerpt(status)}, so jobs find no NVLink peers"
    return None
