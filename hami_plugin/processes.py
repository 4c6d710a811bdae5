"""Runs one program to its end, and kills it with its children if the caller gives up."""

import asyncio
import contextlib
import os
import select
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hami_plugin.errors import CommandError
from hami_plugin.text import excerpt

OUTPUT_LIMIT = 8 << 20


class Answer(NamedTuple):
    status: int
    stdout: str
    stderr: str = ""

    def describe(self) -> str:
        """With the last two lines, which is where tools say why they gave up."""
        lines = f"{self.stdout[-1000:]}\n{self.stderr[-1000:]}".split("\n")
        return f"exit status {self.status}, {excerpt(' '.join([line for line in lines if line.strip()][-2:])[-200:])}"


class Process:
    """Read by a thread that wakes the loop once. asyncio's own subprocesses cost twenty turns of it each."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], stdin: str) -> None:
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, bufsize=0, start_new_session=True
        )
        self.pid, self._stdin, self._abandoned = self._child.pid, stdin.encode(), False

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    async def answer(self) -> Answer:
        loop = asyncio.get_running_loop()
        result: asyncio.Future[Answer | None] = loop.create_future()

        def deliver(answer: Answer | None) -> None:
            if not result.done():
                result.set_result(answer)

        def read() -> None:
            answer = self._communicate()
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(deliver, answer)

        threading.Thread(target=read, daemon=True).start()
        try:
            if answer := await result:
                return answer
            raise CommandError(f"it printed more than {OUTPUT_LIMIT >> 20} MiB")
        except BaseException:
            self._abandoned = True
            kill_with_children(self.pid)
            for _ in range(20):
                if self.alive:
                    await asyncio.sleep(0.01)
            raise

    def _communicate(self) -> Answer | None:
        child = self._child
        assert child.stdin and child.stdout and child.stderr
        with contextlib.suppress(OSError), child.stdin:
            child.stdin.write(self._stdin)
        with child.stdout, child.stderr:
            outputs = {pipe.fileno(): bytearray() for pipe in (child.stdout, child.stderr)}
            poll, still_open = select.poll(), len(outputs)
            for descriptor in outputs:
                poll.register(descriptor, select.POLLIN)
            while still_open:
                if self._abandoned or sum(map(len, outputs.values())) > OUTPUT_LIMIT:
                    return None
                for descriptor, _ in poll.poll(5000):
                    outputs[descriptor] += (chunk := os.read(descriptor, 1 << 16))
                    if not chunk:
                        poll.unregister(descriptor)
                        still_open -= 1
        return Answer(child.wait(), *(data.decode(errors="replace") for data in outputs.values()))


def kill_with_children(pid: int) -> None:
    import psutil  # only ever needed here, and slow to load

    # The group holds children whose parent has gone; the tree holds those that left the group.
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
