"""Log lines as text or JSON, one line to a record whatever the message holds."""

import json
import logging
from datetime import UTC, datetime

from hami_plugin.text import printable


class _Formatter(logging.Formatter):
    """Formats a record with control characters escaped, because messages quote untrusted text."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            fields = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
            return json.dumps(fields | ({"traceback": trace} if trace else {}))
        lines = [f"{time} {record.levelname:<7} {record.getMessage()}", *(trace or "").splitlines()]
        return "\n  ".join(map(printable, lines))


def set_up(level: str, form: str = "text") -> None:
    """Sends our own records from `level` up, and libraries' errors, to stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(form == "json"))
    logging.basicConfig(level=logging.ERROR, handlers=[handler], force=True)
    logging.getLogger("hami_plugin").setLevel(level.upper())
