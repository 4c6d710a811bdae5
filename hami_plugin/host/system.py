"""The machine's commands and files, as seen from wherever its root is mounted."""

import asyncio
import contextlib
import os
import shutil
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from hami_plugin import clock
from hami_plugin.errors import CommandError, NotFound
from hami_plugin.host import processes
from hami_plugin.host.files import list_folder
from hami_plugin.host.processes import Answer
from hami_plugin.text import integer

SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
CDI_FOLDER = "/var/run/cdi"
CONCURRENT_CALLS = 16
_TOP = Path("/")
_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel gives it this inode on every machine
_RESERVED: ContextVar[str] = ContextVar("reserved", default="")  # the tool that this task has to itself


@dataclass(frozen=True)
class Tool:
    """A vendor's program, and where to look for it."""

    name: str
    homes: tuple[str, ...] = ()  # folders searched after PATH
    libraries: tuple[str, ...] = ()
    roots: tuple[str, ...] = ("/",)  # a driver container keeps its tools under a root of its own
    patience: float = 1  # times the usual deadline


def resolve(root: Path, path: str) -> Path:
    """Returns `path` under `root`, following symbolic links as a process confined to `root` would."""
    top = str(root).rstrip("/")
    parts = [""]
    pending = path.split("/")[::-1]
    hops = 0
    while pending:
        part = pending.pop()
        if part == "..":
            parts = parts[:-1] or [""]
        elif part in ("", "."):
            continue
        elif hops < 40 and os.path.islink(link := top + "/".join([*parts, part])):
            target = os.readlink(link)
            hops = hops + 1
            parts = [""] if target.startswith("/") else parts
            pending += target.split("/")[::-1]
        else:
            parts.append(part)
    return Path(top + "/".join(parts) or "/")


class Host:
    """Runs the host's commands and reads its files.

    It is the only way to the hardware, so that the hardware can be simulated, recorded and replayed.
    """

    def __init__(self, root: Path = Path("/"), timeout: float = 30) -> None:
        self.root = root
        self.timeout = timeout
        self.observe: Callable[[str, float, bool], None] = lambda tool, seconds, ok: None
        self._slots: dict[str, asyncio.Semaphore] = {}
        self._environment = dict(os.environ)
        self._chroot = shutil.which("chroot") or "/usr/sbin/chroot"
        self._located: dict[Tool, tuple[Path, str]] = {}
        self._killed: dict[str, list[Process]] = {}

    def path(self, path: str) -> Path:
        """Returns the path at which this process reaches a file of the host."""
        return Path(path) if self.root == _TOP else resolve(self.root, path)

    def hardware_path(self, path: str) -> Path:
        """Does what `path` does, for the files of the kernel and the drivers, which a simulation replaces."""
        return self.path(path)

    def device_file(self, path: str) -> str:
        """Returns the host path that the container runtime must be given for a device file."""
        return path

    def read(self, path: str, limit: int = 4096) -> str | None:
        """Returns the stripped start of a kernel or driver file, or None if it cannot be read."""
        try:
            with open(self.hardware_path(path), "rb", buffering=0) as file:
                return file.read(limit).decode(errors="replace").strip()
        except (OSError, ValueError):
            return None

    def list(self, path: str) -> list[str]:
        return list_folder(self.hardware_path(path))

    def exists(self, path: str) -> bool:
        return os.path.exists(self.hardware_path(path))

    def numa_node(self, bus_id: str | None) -> int | None:
        if not bus_id or "/" in bus_id:
            return None
        node = integer(self.read(f"/sys/bus/pci/devices/{pci_address(bus_id)}/numa_node"))
        return node if node is not None and node >= 0 else None

    def pcie_root(self, bus_id: str) -> str:
        """Returns the root complex that a PCI device hangs on, such as `pci0000:40`, or "" if that is unknown."""
        path = os.path.realpath(self.hardware_path(f"/sys/bus/pci/devices/{pci_address(bus_id)}"))
        return next((part for part in path.split("/") if part.startswith("pci") and ":" in part), "")

    def identity(self) -> str:
        """Returns an id of this machine, so that a cloned disk does not bring another machine's devices along."""
        return self.read("/sys/class/dmi/id/product_uuid") or self.read("/etc/machine-id") or ""

    def boot_id(self) -> str:
        return self.read("/proc/sys/kernel/random/boot_id") or ""

    def sees_all_processes(self) -> bool:
        """Returns whether this process is in the host's PID namespace."""
        return os.stat("/proc/self/ns/pid").st_ino == _FIRST_PID_NAMESPACE

    def locate(self, tool: Tool) -> tuple[Path, str]:
        """Returns the root that a tool lives under, and its path there. Raises NotFound."""
        if (found := self._located.get(tool)) and os.access(resolve(*found), os.X_OK):
            return found
        searched = []
        for name in tool.roots:
            root = self.path(name)
            own = [part for part in os.get_exec_path() if part.startswith("/")] if root == _TOP else []
            for folder in dict.fromkeys([*own, *SYSTEM_PATH, *tool.homes]):
                file = resolve(root, f"{folder}/{tool.name}")
                if os.path.isfile(file) and os.access(file, os.X_OK):
                    self._located[tool] = root, f"{folder}/{tool.name}"
                    return self._located[tool]
            searched.append(str(root))
        folders = ", ".join(["PATH", *tool.homes])
        raise NotFound(f"{tool.name} is not installed (looked in {folders} under {' and '.join(searched)})")

    @contextlib.asynccontextmanager
    async def exclusively(self, tool_name: str) -> AsyncIterator[None]:
        """Waits until no call of a tool runs, and then holds back every call of it but the caller's own."""
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(CONCURRENT_CALLS):
                await stack.enter_async_context(self._slot(tool_name))
            stack.callback(_RESERVED.reset, _RESERVED.set(tool_name))
            yield

    def _slot(self, tool_name: str) -> contextlib.AbstractAsyncContextManager[None]:
        if _RESERVED.get() == tool_name:
            return contextlib.nullcontext()
        return self._slots.setdefault(tool_name, asyncio.Semaphore(CONCURRENT_CALLS))

    async def run(self, tool: Tool, *arguments: str, stdin: str = "") -> Answer:
        """Runs a tool within its deadline, and returns its answer whatever the exit status."""
        async with self._slot(tool.name):
            began = clock.now()
            timeout = self.timeout * tool.patience
            try:
                async with asyncio.timeout(timeout):
                    answer = await self.execute(tool, arguments, stdin)
            except NotFound:
                raise
            except (CommandError, OSError) as error:
                self.observe(tool.name, clock.now() - began, False)
                late = f"gave no answer within {timeout:g} s and was killed; the driver may be stuck"
                cause = late if isinstance(error, TimeoutError) else f"failed: {error}"
                raise CommandError(f"`{' '.join([tool.name, *arguments])}` {cause}") from None
            self.observe(tool.name, clock.now() - began, answer.status == 0)
            return answer

    async def output(self, tool: Tool, *arguments: str, stdin: str = "") -> str:
        """Runs a tool and returns its stdout. Raises CommandError unless it exits with 0."""
        answer = await self.run(tool, *arguments, stdin=stdin)
        if answer.status != 0:
            raise CommandError(f"`{' '.join([tool.name, *arguments])}` failed: {answer.describe()}")
        return answer.stdout

    async def execute(self, tool: Tool, arguments: Sequence[str], stdin: str) -> Answer:
        """Runs the program itself. Simulated, recording and replaying hosts override this step."""
        stuck = [process for process in self._killed.get(tool.name, ()) if process.returncode is None]
        self._killed[tool.name] = stuck
        if stuck:
            raise CommandError(f"an earlier call (pid {stuck[0].pid}) is stuck in the driver and cannot be killed")
        root, program = self.locate(tool)
        command = [program, *arguments]
        env = {**self._environment, "LC_ALL": "C"}
        if root != _TOP:
            command = [self._chroot, str(root), *command]
            env = {"PATH": ":".join(SYSTEM_PATH), "LC_ALL": "C"}
        if tool.libraries:
            env["LD_LIBRARY_PATH"] = ":".join(filter(None, [env.get("LD_LIBRARY_PATH"), *tool.libraries]))
        process = await processes.start(command, env, stdin)
        try:
            return await processes.finish(process)
        except BaseException:
            self._killed[tool.name].append(process)
            raise


def pci_address(bus_id: str) -> str:
    """Returns a bus id as sysfs spells it: in lower case, with a four-digit domain."""
    parts = bus_id.lower().split(":")
    domain = parts[0].lstrip("0") if len(parts) == 3 else ""
    return ":".join([domain.zfill(4), *parts[-2:]])
