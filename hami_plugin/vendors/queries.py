"""Queries that a node may refuse without its devices being any the worse."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from hami_plugin.errors import CommandError, ParseError

Read = Callable[[], Awaitable[None]]


class _Failed(NamedTuple):
    """A query to ask again, and what its failure costs."""

    read: Read
    message: str | None


class OptionalQueries:
    """Runs optional queries, and remembers those that failed, to say what is missing and to ask again."""

    def __init__(self) -> None:
        self._failed: dict[str, _Failed] = {}  # the next to be tried comes first

    @property
    def messages(self) -> list[str]:
        return [failed.message for failed in self._failed.values() if failed.message]

    async def ask(self, key: str, cost: str | None, read: Read) -> None:
        """Runs a query. If it fails and has a `cost`, that is reported as a problem until a retry succeeds."""
        try:
            await read()
            self.drop(key)
        except (CommandError, ParseError) as error:
            self.drop(key)
            self._failed[key] = _Failed(read, cost and f"{cost}: {error}")

    def drop(self, key: str) -> None:
        self._failed.pop(key, None)

    async def retry_one(self) -> None:
        """Retries one failed query. One per poll keeps a node that refuses them all from being busy."""
        if not self._failed:
            return
        key, failed = next(iter(self._failed.items()))
        try:
            await failed.read()
            self.drop(key)
        except (CommandError, ParseError):
            if self._failed.pop(key, None):
                self._failed[key] = failed
