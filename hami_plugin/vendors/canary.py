"""What a vendor supplies so that `verify` can tell, from inside a container, whether that got its share and no more."""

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
    cores: int  # where they are handed out one by one; 0 for a whole device


class CanaryOutput(NamedTuple):
    """What the container printed. All of it is untrusted."""

    env: Mapping[str, str]
    device_files: frozenset[str]  # the entries of /dev, and of the vendor's `device_folders`
    libraries: str  # the paths that a program there has mapped
    answer: str | None  # of the CLI; None where the container does not have it
    failure: str  # what the CLI said when it failed
    allocations: str | None = None  # what the allocating program printed; None where it could not be run


class SeenDevice(NamedTuple):
    """One device as the CLI shows it."""

    names: tuple[str, ...]  # ids or a PCI address; the first is for people
    memory_mib: int | None


class CheckResult(NamedTuple):
    """The result of one check. `skipped` means not verified. A check that does not apply has no result at all."""

    check: str
    status: Literal["ok", "failed", "skipped"]
    message: str
    remedy: str = ""


class MemoryApi(NamedTuple):
    """How a program allocates device memory through the vendor's C library.

    A call is a function's name and its arguments, separated by spaces, and returns 0 on success. An argument is a
    number, `&name` for the address of a pointer-sized variable, or `name` for its value. `size` holds the bytes to
    allocate.
    """

    library: str
    setup: tuple[str, ...]  # the calls that make the container's first device the current one
    allocate: str
    out_of_memory: int  # what `allocate` returns when it refuses
    limit_variable: str = ""  # its value starts with the container's limit in MiB; without it no limit is tried


class Canary(abc.ABC):
    """A vendor's check from inside a container. Its messages name no device, so that equal ones share a line."""

    program: ClassVar[str]
    command: ClassVar[str]  # a line of shell that runs `program`
    runtime_remedy: ClassVar[str]
    limit_remedy: ClassVar[str] = ""
    program_folders: ClassVar[tuple[str, ...]] = ()  # where `program` may be, besides the usual folders
    device_folders: ClassVar[tuple[str, ...]] = ()  # folders below /dev that hold its device files
    variable_prefixes: ClassVar[tuple[str, ...]] = ()  # only these are printed, since others may hold secrets
    memory_api: ClassVar[MemoryApi | None] = None  # without one, allocations are reported as not verified
    needs_root: ClassVar[bool] = False  # its CLI usually fails for other users, so that such a failure proves nothing

    @abc.abstractmethod
    def seen_devices(self, answer: str) -> list[SeenDevice]:
        """Parses the command's output. Raises ParseError or CommandError."""

    def judge(self, assigned: AssignedDevice, output: CanaryOutput) -> Iterator[CheckResult]:
        """Checks that the container sees its own device alone, and then checks the limit that it is shown."""
        if output.answer is None:
            message = f"the container has no {self.program}, so the runtime injected nothing"
            yield CheckResult("device", "failed", message, self.runtime_remedy)
            return
        try:
            if output.failure:
                raise CommandError(excerpt(output.failure))
            seen_devices = self.seen_devices(output.answer)
        except (ParseError, CommandError) as error:
            remedy = f"check that the driver is loaded on the node; if it is, {self.runtime_remedy}"
            yield CheckResult("device", "failed", f"{self.program} fails in the container: {error}", remedy)
            return
        if len(seen_devices) != 1 or {assigned.id, assigned.bus_id}.isdisjoint(seen_devices[0].names):
            seen = ", ".join(device.names[0] for device in seen_devices) or "no device"
            remedy = "keep tenants off the node; look for a webhook or a runtime setting that overrides its devices"
            message = f"{self.program} sees {seen}, and the pod was assigned {assigned.id} ({assigned.bus_id})"
            yield CheckResult("device", "failed", message, remedy)
            return
        yield CheckResult("device", "ok", f"{self.program} sees only the assigned device")
        if assigned.memory_mib or assigned.cores:
            yield self.judge_limit(assigned, output, seen_devices[0])

    def judge_limit(self, assigned: AssignedDevice, output: CanaryOutput, seen: SeenDevice) -> CheckResult:
        """Checks that the memory that the container sees is that of its share. It is not called for a whole device."""
        if not assigned.memory_mib:
            return CheckResult("limit", "skipped", f"{self.program} does not show a limit on cores")
        shown = "no memory size" if seen.memory_mib is None else f"{seen.memory_mib} MiB"
        message = f"{self.program} sees {shown}, and the share is {assigned.memory_mib} MiB"
        if _LEAST_OF_LIMIT * assigned.memory_mib <= (seen.memory_mib or 0) <= assigned.memory_mib:
            return CheckResult("limit", "ok", message)
        return CheckResult("limit", "failed", message, self.limit_remedy)
