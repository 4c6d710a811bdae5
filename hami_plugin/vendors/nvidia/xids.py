"""XID errors from the kernel log, judged by NVIDIA's catalogue, the line itself and the driver's recovery action."""

import re
from dataclasses import dataclass, field
from typing import Any

from hami_plugin.host.kernel_log import Cursor, KernelLog, Record
from hami_plugin.host.system import Host, pci_address
from hami_plugin.model.faults import Fault, Remedy, worst
from hami_plugin.text import integer
from hami_plugin.vendors.nvidia.fabric import SwitchErrors

RECOVERY_CHANGED = 154
_IGNORE = {37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161, *range(162, 166)}
_RESTART_APPLICATION = {
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 75, 76, 77, 80, 88, 89, 139),
    *(*range(68, 73), *range(82, 87), *range(96, 106), *range(126, 136)),
}
# 45 only follows another XID. For 109 the catalogue wants a reset, but cards serve on under upstream's plugins.
HARMLESS = frozenset({*_IGNORE, *_RESTART_APPLICATION, 45, 109})
_RESET_OR_WORSE = {46, 48, 54, 62, 64, 78, 79, 95, 110, 119, 120, 136, 140, 142, 143, 151, 155, 156, 158, 159}
_REMEDIES = {
    **dict.fromkeys(_RESTART_APPLICATION, Remedy.RESTART_POD),  # they are faults only where the operator says so
    79: Remedy.REBOOT,
    **dict.fromkeys((54, 78, 142, 159), Remedy.SERVICE),
}
_HARMLESS_IF = {
    94: r"^(?!.*\bRST: Yes)",
    RECOVERY_CHANGED: r"to 0x0 \(",
    **dict.fromkeys(range(144, 151), r"(?i)\bnon-?fatal\b"),
}
_XID = re.compile(
    r"NVRM: Xid \((?:PCI:)?([0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2})[^)]{0,40}\): ([0-9]{1,5})"
    r"(?:, pid=[^,]*, name=[^,]*)?(.*)"  # a tenant chooses its process's name, which must not sway the verdict
)


def _names_all(setting: str) -> bool:
    return any(word.strip() in ("all", "xids") for word in setting.lower().split(","))


def _listed(xid: int, setting: str) -> bool:
    return _names_all(setting) or xid in map(integer, setting.split(","))


def is_fatal(xid: int, ignored: str, fatal: str, line: str = "") -> bool:
    """Returns whether an XID takes its card out of service.

    `ignored` and `fatal` are upstream's DP_DISABLE_HEALTHCHECKS and DP_ENABLE_HEALTHCHECKS.
    """
    if _listed(xid, fatal) and (_names_all(fatal) or not _names_all(ignored)):
        return True
    harmless = xid in HARMLESS or (xid in _HARMLESS_IF and re.search(_HARMLESS_IF[xid], line))
    return not (harmless or _listed(xid, ignored))


def _needs_more(xid: int, earlier: int) -> bool:
    """Tells whether an XID needs a more drastic remedy than the one that is held for its card."""
    held = xid_fault(earlier, "")
    return worst(held, xid_fault(xid, "")) != held


def xid_fault(xid: int, uuid: str) -> Fault:
    """Returns the fault that a fatal XID stands for. Most need a reset."""
    remedy = _REMEDIES.get(xid, Remedy.RESET)
    advice = "reset the card" if remedy is Remedy.RESET else remedy.advice
    then = "" if remedy is Remedy.REBOOT else f", then run `hami-plugin clear-fault {uuid}`"
    return Fault(f"the kernel logged XID {xid}; {advice}{then}", remedy)


@dataclass(frozen=True)
class XidMemory(Cursor):
    """The stored cursor, with the fatal XIDs that were found up to it."""

    held: dict[str, int] = field(default_factory=dict)
    contained: tuple[str, ...] | None = None  # None: written by the first release, which went by the number alone
    switches: dict[str, int] | None = None  # None: written by a release that read no SXids


class XidLog:
    """Fatal XIDs by PCI address. The log is read from its start, so a restart hides nothing."""

    def __init__(self, host: Host, ignored: str, fatal: str, remembered: XidMemory) -> None:
        self.log = KernelLog(host, b"NVRM", b"SXid", stored=remembered)
        self._ignored = ignored
        self._fatal = fatal
        remembered = remembered if self.log.same_boot else XidMemory()
        self._to_judge_again = dict(remembered.held) if remembered.contained is None else {}
        # Only a line can have made a held 94 fatal, and the first release read no lines.
        line = "" if remembered.contained is None else "RST: Yes"
        self.held = {address: xid for address, xid in remembered.held.items() if is_fatal(xid, ignored, fatal, line)}
        self.contained = set(remembered.contained or ())  # cards whose ECC count a contained error has raised
        self.switches = SwitchErrors({} if _names_all(ignored) else remembered.switches or {})
        self._missed_sxids = remembered.switches is None

    def facts(self) -> dict[str, Any]:
        found = {"held": self.held, "contained": sorted(self.contained), "switches": self.switches.held}
        return self.log.cursor() | found

    def is_doubtful(self, xid: int) -> bool:
        """Returns whether the catalogue has no action for an XID. The driver's recovery action then decides."""
        return xid not in _RESET_OR_WORSE and xid not in _HARMLESS_IF and not _listed(xid, self._fatal)

    def read(self) -> None:
        for record in self.log.read():
            self._take(record)
        self._to_judge_again = {}
        self._missed_sxids = False

    def _take(self, record: Record) -> None:
        message, is_new = record
        is_load = message.startswith("NVRM: loading NVIDIA")
        if (is_new or self._missed_sxids) and not _names_all(self._ignored):
            if is_load:
                self.switches.held.clear()
            self.switches.take(message)
        if is_load:
            for address in {*self.held, *self.contained} if is_new else self._to_judge_again:
                self._after_reload(address, is_new)
        elif match := _XID.match(message):
            address = pci_address(match[1] + ".0")
            if is_new or address in self._to_judge_again:
                if not is_new and self._to_judge_again[address] == int(match[2]) == self.held.get(address):
                    del self.held[address]
                self._judge(address, int(match[2]), match[3])

    def _after_reload(self, address: str, is_new: bool) -> None:
        """Forgets a card's faults, because loading the driver resets every card.

        A stored fault is kept if the load is not new, since it came after any load that was read before.
        """
        self.contained.discard(address)
        if is_new or self.held.get(address) != self._to_judge_again[address]:
            self.held.pop(address, None)

    def _judge(self, address: str, xid: int, line: str) -> None:
        if is_fatal(xid, self._ignored, self._fatal, line):
            earlier = self.held.get(address)
            if earlier is None or self.is_doubtful(earlier) or _needs_more(xid, earlier):
                self.held[address] = xid
            self.contained.discard(address)
        elif xid == RECOVERY_CHANGED and re.search(_HARMLESS_IF[xid], line):
            self.held.pop(address, None)
        elif xid == 94:
            self.contained.add(address)
