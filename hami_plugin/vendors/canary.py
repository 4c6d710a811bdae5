"""How a vendor's own CLI shows, from inside a container, whether that got its share and no more."""

import abc
from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal, NamedTuple

from hami_plugin.errors import CommandError, ParseError
from hami_plugin.text import excerpt

_LEAST_OF_LIMIT = 0.8  # a partition shows its size less what the driver keeps: 2690 MiB of a 3072 MiB vNPU


class AssignedDevice(NamedTuple):
    """The device and the limits that the container was assigned."""

    id: str
    number: int  # its index
    bus_id: str
    memory_mib: int  # 0 where nothing limits it
    cores: int  # where they are handed out one by one


class CanaryOutput(NamedTuple):
    """What the container printed. All of it is untrusted."""

    env: Mapping[str, str]
    device_files: frozenset[str]
    libraries: str  # the paths that a program there has mapped
    answer: str | None  # of the CLI; None where it is not there
    failure: str  # what the CLI said when it failed


class SeenDevice(NamedTuple):
    """One device as the CLI shows it."""

    names: tuple[str, ...]  # ids or a PCI address; the first is for people
    memory_mib: int | None


class CheckResult(NamedTuple):
    """The result of one check."""

    check: str
    status: Literal["ok", "failed", "skipped"]
    message: str
    remedy: str = ""


class Canary(abc.ABC):
    """A vendor's check from inside a container. `command` is a line of shell that runs `program`."""

    program: ClassVar[str]
    command: ClassVar[str]
    runtime_remedy: ClassVar[str]
    limit_remedy: ClassVar[str] = ""

    @abc.abstractmethod
    def seen_devices(self, answer: str) -> list[SeenDevice]:
        """Parses the command's output. Raises ParseError or CommandError."""

    def judge(self, assigned: AssignedDevice, output: CanaryOutput) -> Iterator[CheckResult]:
        """Checks that the container sees its own device alone, and then checks its limit."""
        if output.answer is None:
            message = f"the container has no {self.program}, so the runtime injected nothing"
            yield CheckResult("device", "failed", message, self.runtime_remedy)
            return
        try:
            if output.failure:
                raise CommandError(excerpt(output.failure))
            seen_devices = self.seen_devices(output.answer)
        except (ParseError, CommandError) as error:
            yield CheckResult(
                "device", "failed", f"{self.program} fails in the container: {error}", self.runtime_remedy
            )
            return
        if len(seen_devices) != 1 or {assigned.id, assigned.bus_id}.isdisjoint(seen_devices[0].names):
            seen = ", ".join(device.names[0] for device in seen_devices) or "no device"
            remedy = "keep tenants off the node; look for a webhook or a runtime setting that overrides its devices"
            message = f"{self.program} sees {seen}, and the pod was assigned {assigned.id} ({assigned.bus_id})"
            yield CheckResult("device", "failed", message, remedy)
            return
        yield CheckResult("device", "ok", f"{self.program} sees device {assigned.number} alone")
        yield self.judge_limit(assigned, output, seen_devices[0])

    def judge_limit(self, assigned: AssignedDevice, output: CanaryOutput, seen: SeenDevice) -> CheckResult:
        """Checks that the memory that the container sees is that of its share."""
        if not assigned.memory_mib:
            return CheckResult("limit", "skipped", "its share has no memory limit")
        message = f"{self.program} sees {seen.memory_mib} MiB, and its share is {assigned.memory_mib}"
        if _LEAST_OF_LIMIT * assigned.memory_mib <= (seen.memory_mib or 0) <= assigned.memory_mib:
            return CheckResult("limit", "ok", message)
        return CheckResult("limit", "failed", message, self.limit_remedy)
