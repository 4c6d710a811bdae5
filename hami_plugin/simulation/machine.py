"""A simulated machine: one JSON file, and the /dev and /sys that follow from it.

Run as `python -m hami_plugin.simulation.machine FOLDER TOOL ARGUMENT...` it is one of that machine's CLIs.
"""

import asyncio
import contextlib
import fcntl
import json
import os
import shlex
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from hami_plugin.errors import ConfigError, NotFound
from hami_plugin.host.files import write_atomically
from hami_plugin.host.processes import Answer
from hami_plugin.host.system import Host, Tool
from hami_plugin.simulation import profiles
from hami_plugin.simulation.profiles import SIMULATORS
from hami_plugin.vendors.simulator import State

TOOLS = {tool: (vendor, run) for vendor, simulator in SIMULATORS.items() for tool, run in simulator.programs.items()}
MOODS = ("ok", "hang", "garbage", "fail", "missing")
_BOOT_ID = "proc/sys/kernel/random/boot_id"


class Machine:
    """Keeps a simulated machine in a folder, which several processes may use at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder / "root"
        self._file = folder / "machine.json"

    @classmethod
    def create(cls, folder: Path, names: str) -> "Machine":
        """Makes a machine, or keeps one of the same profile that is there, as real hardware outlives a restart."""
        machine = cls(folder)
        vendors = profiles.build(names)
        with contextlib.suppress(ConfigError):
            if machine.read().get("profile") == names:
                return machine
        if machine.root.exists() and not machine._file.exists():
            raise ConfigError(f"{folder} holds other files; choose an empty folder for the simulated machine")
        try:
            (folder / "limiters").mkdir(parents=True, exist_ok=True)
            shutil.rmtree(machine.root, ignore_errors=True)
            machine._file.write_text("{}")
            for library in (library for simulator in SIMULATORS.values() for library in simulator.libraries):
                (folder / "limiters" / library).write_text(f"a placeholder for {library}; it limits nothing\n")
            with machine.edit() as state:
                state |= vendors | {"profile": names, "boot": str(uuid.uuid4()), "moods": {}, "refused": [], "delay": 0}
            (machine.root / "dev/kmsg").write_text("")
        except OSError as error:
            raise ConfigError(f"cannot make a simulated machine in {folder}: {error.strerror}") from None
        return machine

    def read(self) -> State:
        try:
            state: State = json.loads(self._file.read_bytes())
            return state
        except (OSError, ValueError):
            raise ConfigError(
                f"{self.folder} holds no simulated machine; make one with `hami-plugin simulate`"
            ) from None

    @contextlib.contextmanager
    def edit(self) -> Iterator[State]:
        """Yields the state under a lock, and then writes it and the driver's files if it has changed."""
        self.read()
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state = self.read()
            before = self.read()
            yield state
            if state != before:
                self._write_tree(_tree(before), _tree(state))
                write_atomically(self._file, json.dumps(state).encode())

    def _write_tree(self, before: dict[str, str], after: dict[str, str]) -> None:
        for path in before.keys() - after.keys():
            (self.root / path).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                os.removedirs((self.root / path).parent)
        for path, text in after.items() - before.items():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path).write_text(text + "\n")

    def set_fault(self, vendor: str, index: int, fault: str | None) -> None:
        with self.edit() as state:
            state[vendor]["devices"][index]["fault"] = fault

    def reload_driver(self, vendor: str) -> None:
        """Makes the vendor's files under /dev, /proc and /sys anew, as unloading and loading its driver does."""
        with self.edit() as state:
            for path, text in SIMULATORS[vendor].files(state[vendor]).items():
                write_atomically(self.root / path, f"{text}\n".encode())

    def set_mood(self, tool: str, mood: str) -> None:
        with self.edit() as state:
            state["moods"][tool] = mood

    def log(self, message: str) -> None:
        """Appends a record to the kernel log."""
        path = self.root / "dev/kmsg"
        with path.open("a") as file:
            file.write(f"4,{path.stat().st_size},0,-;{message}\n")

    def log_fault(self, vendor: str, index: int, fault: str) -> bool:
        """Writes a fault to the kernel log. Returns False if it is not one that the kernel logs."""
        if line := SIMULATORS[vendor].log_line(self.read()[vendor]["devices"][index], fault):
            self.log(line)
        return bool(line)

    def delay(self, tool: str) -> float:
        state = self.read()
        return 3600.0 if state["moods"].get(tool) == "hang" else float(state["delay"])

    def call(self, tool: str, arguments: Sequence[str], stdin: str = "") -> Answer:
        vendor, run = TOOLS.get(tool, ("", None))
        with self.edit() as state:
            mood = state["moods"].get(tool, "ok")
            if run is None or vendor not in state or mood == "missing":
                raise NotFound(f"{tool} is not installed on the simulated machine")
            if mood == "garbage":
                return Answer(0, "\x1b[2J| 0, 7 |" + os.urandom(48).decode(errors="replace"))
            if mood == "fail" or any(word in " ".join(arguments) for word in state["refused"]):
                return Answer(1, "", "the simulated driver refuses this call\n")
            return run(state[vendor], arguments, stdin)

    def install(self, folder: Path) -> None:
        """Writes the CLIs as programs."""
        folder.mkdir(parents=True, exist_ok=True)
        for tool, (vendor, _) in TOOLS.items():
            if vendor in self.read():
                command = shlex.join([sys.executable, "-m", "hami_plugin.simulation.machine", str(self.folder), tool])
                write_atomically(folder / tool, f'#!/bin/sh\nexec {command} "$@"\n'.encode(), 0o755)


def _tree(state: State) -> dict[str, str]:
    tree = {
        path: text
        for vendor, simulator in SIMULATORS.items()
        if vendor in state
        for path, text in simulator.files(state[vendor]).items()
    }
    return tree | ({_BOOT_ID: state["boot"], "etc/machine-id": state["profile"]} if state else {})


class SimulatedHost(Host):
    """Answers for the hardware from a simulated machine.

    Limiters and caches still go to the real host, where containers can mount them.
    """

    def __init__(self, machine: Machine, root: Path = Path("/"), timeout: float = 30) -> None:
        super().__init__(root, timeout)
        self.machine = machine
        machine.read()

    def hardware_path(self, path: str) -> Path:
        return Path(f"{self.machine.root}/{path.lstrip('/')}")

    def sees_all_processes(self) -> bool:
        return not self.machine.read().get("own_pid_namespace")

    def device_file(self, path: str) -> str:
        return "/dev/null"  # the runtime insists on a real device

    async def execute(self, tool: Tool, arguments: Sequence[str], stdin: str) -> Answer:
        await asyncio.sleep(self.machine.delay(tool.name))
        return self.machine.call(tool.name, arguments, stdin)


def _answers(arguments: Sequence[str]) -> str:
    """Reads standard input only for a command that asks questions, and no further than it may ask."""
    questions = {"set -t device-share": 1, "set -t reset": 2}.get(" ".join(arguments[:3]), 0)
    return "".join(sys.stdin.readline() for _ in range(questions))


if __name__ == "__main__":
    simulated = Machine(Path(sys.argv[1]))
    name = sys.argv[2]
    words = sys.argv[3:]
    time.sleep(simulated.delay(name))
    answer = simulated.call(name, words, _answers(words))
    print(answer.stdout, end="")
    print(answer.stderr, end="", file=sys.stderr)
    sys.exit(answer.status)
