"""Decides whose each vendor's devices are: this daemon's, another plugin's, or those of another daemon of ours.

A front end only reports whom it finds. The daemon yields to another plugin and to a newer daemon, and it leaves the
devices to an earlier daemon until it can serve them itself.
"""

import asyncio
import enum
from collections.abc import Awaitable, Callable

from hami_plugin import clock
from hami_plugin.model.problems import Problem, Rival, RivalKind

_TAKEOVER_SECONDS = 5  # a shorter wait for the first probe and the first answers is no news


class Owner(enum.Enum):
    """Whose a vendor's devices are."""

    OURS = enum.auto()
    NEXT = enum.auto()  # an earlier daemon's until this one can serve, which preparing the host shows
    THEIRS = enum.auto()


class Ownership:
    """Holds the rivals that the last survey found, and tells its listeners when they change."""

    def __init__(self, why_cannot_serve: Callable[[str], str | None]) -> None:
        self.why_cannot_serve = why_cannot_serve
        self.finders: list[Callable[[], Awaitable[list[Rival]]]] = []
        self.listeners: list[Callable[[], None]] = []
        self.rivals: list[Rival] = []
        self._surveying = asyncio.Lock()
        self._began = clock.now()

    async def survey(self) -> None:
        async with self._surveying:
            before = self.rivals
            self.rivals = [rival for find in self.finders for rival in await find()]
        if self.rivals != before:
            for listener in self.listeners:
                listener()

    def kinds(self, vendor: str, resource: str = "") -> set[RivalKind]:
        """Returns the kinds of rival that a vendor has, or one of its resources."""
        rivals = [rival for rival in self.rivals if rival.vendor == vendor]
        return {rival.kind for rival in rivals if not resource or rival.resource in ("", resource)}

    def owner(self, vendor: str) -> Owner:
        kinds = self.kinds(vendor)
        if not kinds:
            return Owner.OURS
        return Owner.NEXT if kinds == {RivalKind.EARLIER_DAEMON} else Owner.THEIRS

    def _delayed_takeovers(self) -> list[Problem]:
        return [
            Problem("TakeoverDelayed", f"the earlier daemon keeps serving, because this one cannot yet: {why}", vendor)
            for vendor in sorted({rival.vendor for rival in self.rivals if rival.kind is RivalKind.EARLIER_DAEMON})
            for why in [self.why_cannot_serve(vendor) or "it is about to register with the kubelet"]
        ]

    def problems(self) -> list[Problem]:
        problems = [rival.problem for rival in self.rivals if rival.problem]
        return problems + (self._delayed_takeovers() if clock.now() - self._began > _TAKEOVER_SECONDS else [])

    def unready(self) -> list[str]:
        blocking = [rival.problem for rival in self.rivals if rival.problem and rival.problem.blocking]
        return list(map(str, (*self._delayed_takeovers(), *blocking)))
