"""How a vendor's own CLI shows, from inside a container, whether that got its share and no more."""

import abc
from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal, NamedTuple

from hami_plugin.errors import CommandError, ParseError
from hami_plugin.text import excerpt

_LEAST_OF_LIMIT = 0.8  # a partition shows its size less what the driver keeps: 2690 MiB of a 3072 MiB vNPU


class Assigned(NamedTuple):
    """What the container was booked."""

    id: str
    number: int  # its index
    bus_id: str
    memory_mib: int  # 0 where nothing limits it
    cores: int  # where they are handed out one by one


class Inside(NamedTuple):
    """What the container printed. All of it is untrusted."""

    env: Mapping[str, str]
    device_files: frozenset[str]
    libraries: str  # the paths that a program there has mapped
    answer: str | None  # of the CLI; None where it is not there
    failure: str  # what the CLI said when it failed


class Sight(NamedTuple):
    """One device as the CLI shows it."""

    names: tuple[str, ...]  # ids or a PCI address; the first is for people
    memory_mib: int | None


class Proof(NamedTuple):
    """The result of one check."""

    check: str
    status: Literal["ok", "failed", "skipped"]
    message: str
    remedy: str = ""


class Canary(abc.ABC):
    """`command` is a line of shell that runs `program`."""

    program: ClassVar[str]
    command: ClassVar[str]
    runtime_remedy: ClassVar[str]
    limit_remedy: ClassVar[str] = ""

    @abc.abstractmethod
    def sights(self, answer: str) -> list[Sight]:
        """Raises ParseError or CommandError."""

    def judge(self, assigned: Assigned, inside: Inside) -> Iterator[Proof]:
        if inside.answer is None:
            message = f"the container has no {self.program}, so the runtime injected nothing"
            yield Proof("device", "failed", message, self.runtime_remedy)
            return
        try:
            if inside.failure:
                raise CommandError(excerpt(inside.failure))
            sights = self.sights(inside.answer)
        except (ParseError, CommandError) as error:
            yield Proof("device", "failed", f"{self.program} fails in the container: {error}", self.runtime_remedy)
            return
        if len(sights) != 1 or {assigned.id, assigned.bus_id}.isdisjoint(sights[0].names):
            seen = ", ".join(sight.names[0] for sight in sights) or "no device"
            remedy = "keep tenants off the node; look for a webhook or a runtime setting that overrides its devices"
            message = f"{self.program} sees {seen}, and the pod was assigned {assigned.id} ({assigned.bus_id})"
            yield Proof("device", "failed", message, remedy)
            return
        yield Proof("device", "ok", f"{self.program} sees device {assigned.number} alone")
        yield self.judge_limit(assigned, inside, sights[0])

    def judge_limit(self, assigned: Assigned, inside: Inside, sight: Sight) -> Proof:
        if not assigned.memory_mib:
            return Proof("limit", "skipped", "its share has no memory limit")
        message = f"{self.program} sees {sight.memory_mib} MiB, and its share is {assigned.memory_mib}"
        if _LEAST_OF_LIMIT * assigned.memory_mib <= (sight.memory_mib or 0) <= assigned.memory_mib:
            return Proof("limit", "ok", message)
        return Proof("limit", "failed", message, self.limit_remedy)
