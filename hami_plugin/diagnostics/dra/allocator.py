"""Searches one node's devices for an allocation of a pod's claims, by the scheduler's rules. Pure functions."""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hami_plugin.diagnostics.dra.devices import Device
from hami_plugin.diagnostics.dra.specs import ClaimSpec, Request
from hami_plugin.vendors.dra import CORES, MEMORY

MOST_DEVICES = 32  # that Kubernetes allocates to one claim
MOST_STEPS = 5000  # of one search, which can take exponential time


class Obstacle(enum.IntEnum):
    """Why a request cannot have a device, from the nearest miss to the farthest."""

    NONE = 0
    CONSTRAINT = 1
    TAINTED = 2
    CORDONED = 3
    FAULTY = 4
    OTHER_CAPACITY = 5
    CORES = 6
    MEMORY = 7
    TOO_LARGE = 8
    TOO_FEW_DEVICES = 9
    UNKNOWN_CAPACITY = 10
    SELECTOR = 11


class Booking(NamedTuple):
    """One device that the search has given to a request."""

    claim: int  # its position among the pod's claims
    request: Request
    device: Device


class Verdict(NamedTuple):
    """Whether a request can have one device. For a capacity that falls short, the amounts needed and free."""

    obstacle: Obstacle
    device: Device
    capacity: str = ""
    needed: int = 0
    free: int = 0


class Outcome(NamedTuple):
    """The result of a search. For a miss, `bookings` are those of the requests before the one that is `stuck`."""

    bookings: tuple[Booking, ...]
    stuck: Request | None = None


class TooHard(Exception):
    """The search was given up, so it is unknown whether the claims fit."""


def _shortage(device: Device, request: Request, bookings: Sequence[Booking]) -> Verdict | None:
    """Returns the first capacity of which the device has too little at all, or else too little left."""
    if unknown := [name for name, _ in request.capacity if name not in device.capacity]:
        return Verdict(Obstacle.UNKNOWN_CAPACITY, device, unknown[0])
    needs = device.needs(request)
    for name, needed in needs.items():
        if needed > device.capacity[name].largest:
            return Verdict(Obstacle.TOO_LARGE, device, name, needed, device.capacity[name].largest)
    own = [device.needs(booking.request) for booking in bookings if booking.device is device]
    shortages = []
    for name, needed in needs.items():
        free = device.capacity[name].total - device.consumed[name] - sum(amounts[name] for amounts in own)
        if device.shareable and needed > free:
            shortages.append(Verdict(_by_capacity(name), device, name, needed, max(0, free)))
    return max(shortages, key=lambda verdict: verdict.obstacle, default=None)


def _by_capacity(name: str) -> Obstacle:
    return {MEMORY: Obstacle.MEMORY, CORES: Obstacle.CORES}.get(name, Obstacle.OTHER_CAPACITY)


def judge(device: Device, request: Request, bookings: Sequence[Booking]) -> Verdict:
    """Returns the farthest reason why the request cannot have the device beside these bookings, or NONE."""
    if shortage := _shortage(device, request, bookings):
        return shortage
    is_booked = not device.shareable and any(booking.device is device for booking in bookings)
    if is_booked or (device.held_whole and not request.admin_access):
        name = max(device.capacity, key=_by_capacity, default="")
        return Verdict(_by_capacity(name), device, name, device.needs(request).get(name, 0))
    if device.withdrawn or device.untolerated_taint(request):
        if device.summary and device.summary.fault:
            return Verdict(Obstacle.FAULTY, device)
        return Verdict(Obstacle.CORDONED if device.summary and device.summary.cordoned else Obstacle.TAINTED, device)
    return Verdict(Obstacle.NONE, device)


def needed_by_all(request: Request, devices: Sequence[Device]) -> list[Device]:
    """Returns the devices that `allocationMode: All` must get.

    The scheduler of Kubernetes 1.34 leaves out a device that is too small, or shared and without room. It needs
    every other one, even if that is tainted or is another claim's.
    """
    return [device for device in devices if not device.withdrawn and not _shortage(device, request, ())]


class Search:
    """One search on one node. `selected` returns the node's devices that a request's selectors and class leave."""

    def __init__(self, claims: Sequence[ClaimSpec], selected: Callable[[Request], Sequence[Device]]) -> None:
        self._claims = claims
        self._selected = selected
        self._requests = [(i, alternatives) for i, claim in enumerate(claims) for alternatives in claim.requests]
        self._steps = 0
        self._farthest = -1
        self._miss = Outcome(())

    def run(self) -> Outcome:
        """Returns the first allocation, or else the farthest that the search got. Raises TooHard."""
        try:
            bookings = self._serve(0, ())
        except RecursionError:
            raise TooHard from None
        return self._miss if bookings is None else Outcome(bookings)

    def _serve(self, position: int, bookings: tuple[Booking, ...]) -> tuple[Booking, ...] | None:
        """Serves the requests from `position` on. Of alternatives that all miss, the last is blamed."""
        if position == len(self._requests):
            return bookings
        claim, alternatives = self._requests[position]
        if position > self._farthest:
            self._farthest = position
            self._miss = Outcome(bookings, stuck=alternatives[-1])
        for request in alternatives:
            for extended in self._choices(claim, request, bookings):
                if (complete := self._serve(position + 1, extended)) is not None:
                    return complete
        return None

    def _choices(self, claim: int, request: Request, bookings: tuple[Booking, ...]) -> Iterator[tuple[Booking, ...]]:
        """Yields the bookings with each way of serving one more request."""
        devices = self._selected(request)
        if not request.devices:
            devices = needed_by_all(request, devices)
        if sum(booking.claim == claim for booking in bookings) + (request.devices or len(devices)) > MOST_DEVICES:
            return
        if request.devices:
            yield from self._pick(claim, request, devices, request.devices, bookings)
            return
        for device in devices:
            booking = Booking(claim, request, device)
            if device.is_padding or not self._allows(booking, bookings):
                return
            bookings += (booking,)
        if devices:
            yield bookings

    def _pick(
        self, claim: int, request: Request, devices: Sequence[Device], count: int, bookings: tuple[Booking, ...]
    ) -> Iterator[tuple[Booking, ...]]:
        """Yields the bookings with each set of `count` more devices. A shared one can be picked more than once."""
        if not count:
            yield bookings
            return
        usable = [device for device in devices if self._allows(Booking(claim, request, device), bookings)]
        for i, device in enumerate(usable):
            if count > 1 and sum(_most_picks(other, request) for other in usable[i:]) < count:
                return
            yield from self._pick(claim, request, usable[i:], count - 1, (*bookings, Booking(claim, request, device)))

    def _allows(self, booking: Booking, bookings: Sequence[Booking]) -> bool:
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise TooHard
        if judge(booking.device, booking.request, bookings).obstacle:
            return False
        for constraint in self._claims[booking.claim].constraints:
            if not constraint.binds(booking.request):
                continue
            value = booking.device.attribute(constraint.attribute)
            peers = (other for other in bookings if other.claim == booking.claim and constraint.binds(other.request))
            agreements = (peer.device.attribute(constraint.attribute) == value for peer in peers)
            if value is None or constraint.distinct in agreements:
                return False
        return True


def _most_picks(device: Device, request: Request) -> int:
    """Returns how often the request could pick the device, if it were the pod's only one."""
    if not device.shareable:
        return 1
    needs = device.needs(request).items()
    fitting = ((device.capacity[name].total - device.consumed[name]) // needed for name, needed in needs if needed)
    return min(fitting, default=MOST_DEVICES)
