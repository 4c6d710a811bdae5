"""Keeps a new install from failing open. A vendor that has once served on this node is never held back again."""

from dataclasses import dataclass

from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.frontends.device_plugin import widening
from hami_plugin.host.state import StateDirectory
from hami_plugin.kube.client import NodeClient
from hami_plugin.model.problems import Problem
from hami_plugin.node.core import NodeCore
from hami_plugin.schedulers.api import Scheduler


@dataclass(frozen=True)
class _Stored:
    """The schema of first-install.json."""

    held_back: tuple[str, ...] = ()


def new_vendors(state: StateDirectory, never_served: set[str]) -> set[str]:
    """Adds the vendors that an earlier run held back to those that have never served on this node."""
    return never_served.union(state.file("first-install").load_as(_Stored, _Stored()).held_back)


class FirstInstall:
    """Judges each vendor's first resources before the scheduler hears of them."""

    def __init__(
        self, flags: Flags, state: StateDirectory, cluster: NodeClient, core: NodeCore, scheduler: Scheduler
    ) -> None:
        self._flags = flags
        self._cluster = cluster
        self._core = core
        self._scheduler = scheduler
        self._file = state.file("first-install")
        never_served = {name for name, runner in core.runners.items() if not runner.configured.has_served}
        self._pending = new_vendors(state, never_served) & scheduler.vendor_keys.keys() & core.runners.keys()
        if flags[options.ALLOW_WIDENING]:
            self._pending = set()
        self.problems: dict[str, Problem] = {}  # by vendor
        self._save()

    def _save(self) -> None:
        self._file.save({"held_back": sorted(self._pending)})

    def _offering(self) -> set[str]:
        return self._pending & {resource.vendor for resource in self._core.state.resources.values()}

    def judge(self) -> None:
        """Updates `problems`, and lets go for good of each vendor that has none and that no other plugin serves."""
        state = self._core.state
        node = self._cluster.node
        if node is None or not state.informed:
            return
        resources = list(state.resources.values())
        for vendor in self._offering():
            configured = self._core.runners[vendor].configured
            self.problems.pop(vendor, None)
            if reason := widening.objection(self._flags, configured, resources, self._scheduler, node.annotations):
                message = f"nothing is offered: {reason}"
                self.problems[vendor] = Problem("ConfigNotFound", message, vendor, blocking=True)
            elif not self._core.ownership.kinds(vendor):
                self._pending.remove(vendor)
                self._save()
