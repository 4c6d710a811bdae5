"""Saves what discovery learns from a machine, and plays it back on another."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hami_plugin.errors import CommandError, ConfigError, NotFound, ParseError
from hami_plugin.host.processes import Answer
from hami_plugin.host.system import Host, Tool
from hami_plugin.text import load_json

FORMAT = 1
INDEX = "recording.json"


class RecordingHost(Host):
    """Keeps each command's raw output in a file of its own, and the files it read in the index."""

    def __init__(self, inner: Host, folder: Path) -> None:
        super().__init__(inner.root, inner.timeout)
        self._inner = inner
        self._folder = folder
        self._index: dict[str, Any] = {"format": FORMAT, "commands": {}, "read": {}, "list": {}, "exists": {}}
        self._outputs: dict[str, str] = {}

    def hardware_path(self, path: str) -> Path:
        return self._inner.hardware_path(path)

    def identity(self) -> str:
        return self._inner.identity()  # kept out of a recording, which people pass around

    def read(self, path: str, limit: int = 4096) -> str | None:
        self._index["read"][path] = text = super().read(path, limit)
        return text

    def list(self, path: str) -> list[str]:
        self._index["list"][path] = names = super().list(path)
        return names

    def exists(self, path: str) -> bool:
        self._index["exists"][path] = found = super().exists(path)
        return found

    async def execute(self, tool: Tool, arguments: Sequence[str], stdin: str) -> Answer:
        answer = await self._inner.execute(tool, arguments, stdin)
        command = " ".join([tool.name, *arguments])
        name = f"{len(self._outputs):03}-{re.sub(r'[^A-Za-z0-9]+', '-', command)[:60]}.txt"
        self._outputs[name] = answer.stdout
        self._index["commands"][command] = {"status": answer.status, "stdout": name, "stderr": answer.stderr}
        return answer

    def save(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for name, text in {**self._outputs, INDEX: json.dumps(self._index, indent=1)}.items():
                (self._folder / name).write_bytes(text.encode())
        except OSError as error:
            raise ConfigError(f"cannot record into {self._folder}: {error.strerror}; choose another folder") from None


class ReplayHost(Host):
    """Answers from a recording, and touches nothing else."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            index = load_json((folder / INDEX).read_bytes(), INDEX)
            if index["format"] != FORMAT:
                raise ValueError(f"format {index['format']} is not known to this release")
            self._files = {path: str(text) for path, text in index["read"].items() if text is not None}
            self._folders = {path: [str(name) for name in names] for path, names in index["list"].items()}
            self._present = {path for path, found in index["exists"].items() if found}
            self._answers = {
                command: Answer(
                    int(entry["status"]),
                    (folder / Path(entry["stdout"]).name).read_bytes().decode(errors="replace"),
                    str(entry["stderr"]),
                )
                for command, entry in index["commands"].items()
            }
        except (OSError, ParseError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise ConfigError(f"{folder} is not a recording ({error}); make one with `discover --record`") from None

    def read(self, path: str, limit: int = 4096) -> str | None:
        return self._files.get(path)

    def list(self, path: str) -> list[str]:
        return self._folders.get(path, [])

    def exists(self, path: str) -> bool:
        return path in self._present

    async def execute(self, tool: Tool, arguments: Sequence[str], stdin: str) -> Answer:
        if answer := self._answers.get(" ".join([tool.name, *arguments])):
            return answer
        if not any(command.startswith(tool.name) for command in self._answers):
            raise NotFound(f"the recording has no answer from {tool.name}")
        raise CommandError("it is not in the recording")
