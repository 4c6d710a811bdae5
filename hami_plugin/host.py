"""The machine's commands and files, as seen from wherever its root is mounted."""

import asyncio
import contextlib
import os
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hami_plugin.errors import CommandError, NotFound
from hami_plugin.files import list_folder
from hami_plugin.text import excerpt, integer

SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
OUTPUT_LIMIT = 8 << 20
CONCURRENT_CALLS = 16


@dataclass(frozen=True)
class Tool:
    name: str
    homes: tuple[str, ...] = ()  # folders searched after PATH
    libraries: tuple[str, ...] = ()
    roots: tuple[str, ...] = ("/",)  # a driver container keeps its tools under a root of its own


class Answer(NamedTuple):
    status: int
    stdout: str
    stderr: str = ""

    def describe(self) -> str:
        """With the last two lines, which is where tools say why they gave up."""
        lines = f"{self.stdout[-1000:]}\n{self.stderr[-1000:]}".split("\n")
        return f"exit status {self.status}, {excerpt(' '.join([line for line in lines if line.strip()][-2:])[-200:])}"


def resolve(root: Path, path: str) -> Path:
    """`path` under `root`, following symbolic links as a process confined to `root` would."""
    current, pending, hops = root, path.split("/")[::-1], 0
    while pending:
        part = pending.pop()
        if part == "..":
            current = current.parent if current != root else root
        elif hops < 40 and os.path.islink(current / part):
            target, hops = os.readlink(current / part), hops + 1
            current = root if target.startswith("/") else current
            pending += target.split("/")[::-1]
        else:
            current = current / part
    return current


class Host:
    def __init__(self, root: Path = Path("/"), timeout: float = 30) -> None:
        self.root = root
        self.timeout = timeout
        self.observe: Callable[[str, float, bool], None] = lambda tool, seconds, ok: None
        self._slots: dict[str, asyncio.Semaphore] = {}
        self._killed: dict[str, list[asyncio.subprocess.Process]] = {}

    def path(self, path: str) -> Path:
        """Where this process reaches a file of the host."""
        return Path(path) if self.root == Path("/") else resolve(self.root, path)

    def hardware_path(self, path: str) -> Path:
        """Like `path`, for what the kernel and the drivers provide."""
        return self.path(path)

    def device_file(self, path: str) -> str:
        """The host path that the container runtime must be given for a device file."""
        return path

    def read(self, path: str) -> str | None:
        try:
            with self.hardware_path(path).open(errors="replace") as file:
                return file.read(4096).strip()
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

    def identity(self) -> str:
        """Differs between machines, so that a cloned disk does not bring another's devices along."""
        return self.read("/sys/class/dmi/id/product_uuid") or self.read("/etc/machine-id") or ""

    def boot_id(self) -> str:
        return self.read("/proc/sys/kernel/random/boot_id") or ""

    def locate(self, tool: Tool) -> tuple[Path, str]:
        """The root that a tool lives under, and its path there."""
        searched = []
        for name in tool.roots:
            root = self.path(name)
            own = [part for part in os.get_exec_path() if part.startswith("/")] if root == Path("/") else []
            for folder in dict.fromkeys([*own, *SYSTEM_PATH, *tool.homes]):
                file = resolve(root, f"{folder}/{tool.name}")
                if os.path.isfile(file) and os.access(file, os.X_OK):
                    return root, f"{folder}/{tool.name}"
            searched.append(str(root))
        folders = ", ".join(["PATH", *tool.homes])
        raise NotFound(f"{tool.name} is not installed (looked in {folders} under {' and '.join(searched)})")

    async def run(self, tool: Tool, *arguments: str, stdin: str = "") -> Answer:
        async with self._slots.setdefault(tool.name, asyncio.Semaphore(CONCURRENT_CALLS)):
            began = time.monotonic()
            try:
                async with asyncio.timeout(self.timeout):
                    answer = await self.execute(tool, arguments, stdin)
            except NotFound:
                raise
            except (CommandError, OSError) as error:
                self.observe(tool.name, time.monotonic() - began, False)
                late = f"gave no answer within {self.timeout:g} s and was killed; the driver may be stuck"
                cause = late if isinstance(error, TimeoutError) else f"failed: {error}"
                raise CommandError(f"`{' '.join([tool.name, *arguments])}` {cause}") from None
            self.observe(tool.name, time.monotonic() - began, answer.status == 0)
            return answer

    async def output(self, tool: Tool, *arguments: str, stdin: str = "") -> str:
        answer = await self.run(tool, *arguments, stdin=stdin)
        if answer.status != 0:
            raise CommandError(f"`{' '.join([tool.name, *arguments])}` failed: {answer.describe()}")
        return answer.stdout

    async def execute(self, tool: Tool, arguments: Sequence[str], stdin: str) -> Answer:
        stuck = self._killed[tool.name] = [p for p in self._killed.get(tool.name, ()) if p.returncode is None]
        if stuck:
            raise CommandError(f"an earlier call (pid {stuck[0].pid}) is stuck in the driver and cannot be killed")
        root, program = self.locate(tool)
        command, env = [program, *arguments], {**os.environ, "LC_ALL": "C"}
        if root != Path("/"):
            command = [shutil.which("chroot") or "/usr/sbin/chroot", str(root), *command]
            env = {"PATH": ":".join(SYSTEM_PATH), "LC_ALL": "C"}
        if tool.libraries:
            env["LD_LIBRARY_PATH"] = ":".join(filter(None, [env.get("LD_LIBRARY_PATH"), *tool.libraries]))
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
        )
        assert process.stdin and process.stdout and process.stderr
        try:
            process.stdin.write(stdin.encode())
            process.stdin.close()
            stdout, stderr = await asyncio.gather(_drain(process.stdout), _drain(process.stderr))
            return Answer(await process.wait(), stdout, stderr)
        except BaseException:
            _kill_with_children(process.pid)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), 0.2)
            self._killed[tool.name].append(process)
            # asyncio has no public way to close the pipes of a process whose output was left unread.
            process._transport.close()  # type: ignore[attr-defined]
            raise


def pci_address(bus_id: str) -> str:
    """The spelling that sysfs uses: lower case, with a four-digit domain."""
    parts = bus_id.lower().split(":")
    domain = parts[0].lstrip("0") if len(parts) == 3 else ""
    return ":".join([domain.zfill(4), *parts[-2:]])


async def _drain(stream: asyncio.StreamReader) -> str:
    data = bytearray()
    while chunk := await stream.read(1 << 16):
        data += chunk
        if len(data) > OUTPUT_LIMIT:
            raise CommandError(f"it printed more than {OUTPUT_LIMIT >> 20} MiB")
    return data.decode(errors="replace")


def _kill_with_children(pid: int) -> None:
    import psutil  # only ever needed here, and slow to load

    # The group holds children whose parent has gone; the tree holds those that left the group.
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
