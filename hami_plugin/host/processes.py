"""Runs one program to its end, and kills it with its children if the caller gives up."""

import asyncio
import contextlib
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

from hami_plugin.errors import CommandError
from hami_plugin.text import excerpt

OUTPUT_LIMIT = 8 << 20
_DYING_SECONDS = 0.2


class Answer(NamedTuple):
    """What a program printed, and how it ended."""

    status: int
    stdout: str
    stderr: str = ""

    def describe(self) -> str:
        """Returns the exit status with the last two lines of output, which is where tools say why they gave up."""
        lines = f"{self.stdout[-1000:]}\n{self.stderr[-1000:]}".split("\n")
        return f"exit status {self.status}, {excerpt(' '.join([line for line in lines if line.strip()][-2:])[-200:])}"


async def start(command: Sequence[str], env: Mapping[str, str], stdin: str = "") -> Process:
    process = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE if stdin else DEVNULL, stdout=PIPE, stderr=PIPE, env=env, start_new_session=True
    )
    if process.stdin:
        process.stdin.write(stdin.encode())
        process.stdin.close()
    return process


async def finish(process: Process) -> Answer:
    """Waits for a process and returns its answer. If it is cancelled or fails, it kills the process."""
    assert process.stdout and process.stderr
    reads = [asyncio.create_task(_read(stream)) for stream in (process.stdout, process.stderr)]
    try:
        stdout, stderr = await asyncio.gather(*reads)
        return Answer(await process.wait(), stdout, stderr)
    except BaseException:
        kill_with_children(process.pid)
        for read in reads:
            read.cancel()
        await asyncio.wait(reads)
        with contextlib.suppress(TimeoutError):  # one that is stuck in the driver cannot be killed
            await asyncio.wait_for(_until_dead(process), _DYING_SECONDS)
        raise


async def _until_dead(process: Process) -> None:
    """Empties the pipes and waits for the exit. A process counts as running until its pipes have closed."""
    for stream in (process.stdout, process.stderr):
        while stream and await stream.read(1 << 20):
            pass
    await process.wait()


async def _read(stream: asyncio.StreamReader) -> str:
    try:
        await stream.readexactly(OUTPUT_LIMIT + 1)
    except asyncio.IncompleteReadError as whole:
        return whole.partial.decode(errors="replace")
    raise CommandError(f"it printed more than {OUTPUT_LIMIT >> 20} MiB")


def kill_with_children(pid: int) -> None:
    # The group holds children whose parent has gone; the tree holds those that left the group.
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
