"""The handshake and the node lock: two node annotations that scheduler and plugin take turns to write."""

from datetime import UTC, datetime
from typing import NamedTuple

from hami_plugin.errors import ParseError
from hami_plugin.text import excerpt


def answer(now: datetime) -> str:
    return f"Reported_{now:%Y.%m.%d %H:%M:%S}"


def is_request(value: str) -> bool:
    return "Requesting" in value


def is_answer(value: str) -> bool:
    return value.startswith("Reported") and not is_request(value) and "Deleted" not in value


def stamp(value: str) -> datetime | None:
    """Returns a handshake's time, read as UTC although the writer used its own zone and did not say which."""
    try:
        return datetime.strptime(value.partition("_")[2].replace(".", "-"), "%Y-%m-%d %H:%M:%S").replace(tzinfo=UTC)
    except ValueError:
        return None


class Lock(NamedTuple):
    """A node lock's value."""

    since: datetime
    holder: str | None  # namespace/name; Volcano and old HAMi releases name nobody


def parse_lock(value: str) -> Lock:
    time, *names = value.split(",")
    try:
        since = datetime.fromisoformat(time)
        if since.tzinfo is None or len(names) not in (0, 2):
            raise ValueError
    except ValueError:
        raise ParseError(f"{excerpt(value)} is not of the form TIME,NAMESPACE,POD") from None
    return Lock(since, "/".join(names) or None)
