"""Follows a planned change of a vendor's driver, during which the driver's absence is no fault."""

from collections.abc import Mapping

from hami_plugin import clock
from hami_plugin.model.problems import Problem
from hami_plugin.vendors.api import FollowsUpgrades, Vendor

DRIVER_DUE_SECONDS = 1800  # the label goes before the new driver is built and loaded


class DriverUpgrade:
    """Invariant: an upgrade lasts from the pause label to the first good probe after it, or until that is overdue."""

    def __init__(self, vendor: Vendor, under_way: bool) -> None:
        self._vendor = vendor
        self.paused_by: str | None = None
        self.under_way = under_way
        self._driver_due: float | None = None

    def follow_labels(self, labels: Mapping[str, str]) -> bool:
        """Takes in the node's labels, and returns whether the pause has changed."""
        before = self.paused_by
        self.paused_by = self._vendor.follow_labels(labels) if isinstance(self._vendor, FollowsUpgrades) else None
        if self.paused_by:
            self.under_way = True
            self._driver_due = None
        return self.paused_by != before

    def observe(self, answered: bool) -> None:
        """Takes in whether the driver has answered a probe. One that the pause has overtaken says nothing."""
        if self.under_way and not self.paused_by:
            self._driver_due = self._driver_due or clock.now() + DRIVER_DUE_SECONDS
            self.under_way = not answered and clock.now() < self._driver_due

    def problems(self) -> list[Problem]:
        if not self.under_way:
            return []
        cause = f"the node has the label {self.paused_by}" if self.paused_by else "the new driver has not answered yet"
        return [Problem("DriverUpgrade", f"the devices are closed to new pods, because {cause}", self._vendor.name)]
