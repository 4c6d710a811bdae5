"""`hami-plugin bill`."""

import argparse
import csv
import logging
import re
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from hami_plugin.cli.output import print_json, short_model, table
from hami_plugin.config.flags import Flags, Option, duration, matching, one_of, text
from hami_plugin.diagnostics.bill import hours
from hami_plugin.diagnostics.bill.hours import Bill, Line, Period
from hami_plugin.diagnostics.bill.prometheus import Prometheus
from hami_plugin.diagnostics.bill.queries import History
from hami_plugin.errors import ConfigError
from hami_plugin.kube.api import tls_context
from hami_plugin.kube.credentials import basic_authorization
from hami_plugin.text import printable

log = logging.getLogger(__name__)
_MOST_STEPS = 3_000_000  # a year at 15 s fits
_MOST_GAPS = 10
_MATCHER = r'[A-Za-z_][A-Za-z0-9_]* *(=|!=|=~|!~) *"([^"\\]|\\.)*"'


def _instant(value: object) -> int:
    """Reads a date or a time, which is in UTC unless it names a zone."""
    try:
        moment = datetime.fromisoformat(text(value))
        return int(moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).timestamp())
    except (ValueError, OverflowError):
        raise ValueError("a date such as 2026-03-01, or a time such as 2026-03-01T08:00+01:00") from None


def _month(value: object) -> Period:
    try:
        first = datetime.strptime(text(value), "%Y-%m").replace(tzinfo=UTC)
        return Period(int(first.timestamp()), int((first + timedelta(days=31)).replace(day=1).timestamp()))
    except (ValueError, OverflowError):
        raise ValueError("a month such as 2026-03") from None


URL = Option("prometheus", text, "", "the URL of the Prometheus that scrapes the daemons", placeholder="URL")
MONTH: Option[Period | None] = Option(
    "month", _month, None, "the calendar month to bill, in UTC, such as 2026-03", placeholder="YYYY-MM"
)
FROM: Option[int | None] = Option(
    "from",
    _instant,
    None,
    "the start of the period to bill, as a date or a time; use it instead of --month",
    placeholder="TIME",
)
TO: Option[int | None] = Option(
    "to", _instant, None, "the end of that period, which is not included; by default, now", placeholder="TIME"
)
BY = Option(
    "by",
    one_of("namespace", "pod"),
    "namespace",
    "whether each line is for a namespace or a pod, together with a device model",
)
OUTPUT = Option("output", one_of("table", "wide", "json", "csv"), "table", "the format of the output", (), ("-o",))
INTERVAL = Option("scrape-interval", duration, 30, "how often Prometheus scrapes the daemons, such as 1m")
MAX_GAP = Option(
    "max-gap", duration, 3600, "the longest gap in the data through which a pod is still billed, such as 2h"
)
MATCH = Option(
    "match",
    matching(f"{_MATCHER}( *, *{_MATCHER})*", 'label matchers such as cluster="prod"'),
    "",
    'bill only the series that have these target labels, such as cluster="prod"',
    placeholder="LABEL=TEXT",
)
TOKEN_FILE = Option("prometheus-token-file", text, "", "a file that holds a bearer token for Prometheus")
USER = Option("prometheus-user", text, "", "the user for basic authentication")
PASSWORD_FILE = Option("prometheus-password-file", text, "", "a file with that user's password")
CA_FILE = Option(
    "prometheus-ca-file",
    text,
    "",
    "a file with the CA of Prometheus' certificate; by default, the system's CAs are used",
)
OPTIONS = (URL, MONTH, FROM, TO, BY, OUTPUT, INTERVAL, MAX_GAP, MATCH, TOKEN_FILE, USER, PASSWORD_FILE, CA_FILE)
EXAMPLE = "bill --prometheus http://localhost:9090 --month 2026-03 -o csv"


def main(flags: Flags, given: argparse.Namespace) -> int:
    now = int(time.time())
    period = _period(flags, now)
    prometheus = _connect(flags)
    margin = flags[MAX_GAP] + flags[INTERVAL]
    surroundings = Period(period.start - margin, min(now, period.end + margin))
    if surroundings.end - surroundings.start > _MOST_STEPS * flags[INTERVAL]:
        raise ConfigError(f"the period has more than {_MOST_STEPS:,} scrape intervals; bill it in parts")
    history = History(prometheus, flags[INTERVAL], flags[MATCH])
    by_pod = flags[BY] == "pod"
    bill = hours.make(history, period, surroundings, flags[MAX_GAP], by_pod)
    if not bill.has_data:
        raise ConfigError(
            f"Prometheus has nothing to bill from between {_iso(period.start)} and {_iso(period.end)}; check its "
            "retention, that it scraped the daemons then, and that they exported hami_plugin_container_device_fraction"
        )
    columns = [name for name in Line._fields if by_pod or name != "pod"]
    if flags[OUTPUT] == "json":
        _print_json(bill, period, columns, sorted(prometheus.warnings))
    elif flags[OUTPUT] == "csv":
        rows = [[_csv_cell(getattr(line, name)) for name in columns] for line in bill.lines]
        csv.writer(sys.stdout, lineterminator="\n").writerows([columns, *rows])
    else:
        print(f"Device-hours from {_iso(period.start)} to {_iso(period.end)}")
        print(_draw(bill, columns, wide=flags[OUTPUT] == "wide") if bill.lines else "No pod held a device.")
    _warn(bill, prometheus)
    return 0


def _period(flags: Flags, now: int) -> Period:
    """Returns the period that was asked for, up to now."""
    start = flags[FROM]
    end = flags[TO]
    month = flags[MONTH]
    if month and start is None and end is None:
        start, end = month
    elif month or start is None:
        raise ConfigError("give the period either as --month 2026-03, or as --from DATE and perhaps --to DATE")
    end = now if end is None else min(end, now)
    if start >= end:
        raise ConfigError(f"the period starts at {_iso(start)}, which must be in the past and before its end")
    if not flags[INTERVAL]:
        raise ConfigError("--scrape-interval must be at least 1s")
    return Period(start, end)


def _connect(flags: Flags) -> Prometheus:
    if not re.fullmatch(r"https?://[^@?#\s]+", flags[URL]):  # not quoted in the message, as it may hold a password
        raise ConfigError("--prometheus must be a URL such as http://localhost:9090, without credentials or a query")
    if bool(flags[USER]) != bool(flags[PASSWORD_FILE]) or (flags[USER] and flags[TOKEN_FILE]):
        raise ConfigError("give either --prometheus-token-file, or --prometheus-user with --prometheus-password-file")
    headers = {}
    if flags[TOKEN_FILE]:
        token = _secret(flags, TOKEN_FILE).strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise ConfigError(f"--{TOKEN_FILE.name} must hold one token and nothing else")
        headers["Authorization"] = f"Bearer {token}"
    if flags[USER]:
        headers["Authorization"] = basic_authorization(flags[USER], _secret(flags, PASSWORD_FILE))
    tls = tls_context(verify=True)
    try:
        if flags[CA_FILE]:
            tls.load_verify_locations(flags[CA_FILE])
        else:
            tls.load_default_certs()
    except OSError as error:
        raise ConfigError(f"--{CA_FILE.name} must name a file of PEM certificates: {error}") from None
    return Prometheus(flags[URL], headers, tls)


def _secret(flags: Flags, option: Option[str]) -> str:
    try:
        return Path(flags[option]).read_text("utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise ConfigError(f"--{option.name} cannot be read: {error}") from None
    except UnicodeError:
        raise ConfigError(f"--{option.name} must be text in UTF-8") from None


def _iso(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _csv_cell(value: str | float | None) -> str:
    """Formats a cell. Text that a spreadsheet could run as a formula, even after a `;`, gets an apostrophe first."""
    if not isinstance(value, str):
        return "" if value is None else f"{value:.6f}"
    return re.sub(r'(^|;)(?=[\s"]*[-=+@])', r"\1'", printable(value))


def _print_json(bill: Bill, period: Period, columns: list[str], warnings: list[str]) -> None:
    print_json(
        {
            "from": _iso(period.start),
            "to": _iso(period.end),
            "lines": [{name: getattr(line, name) for name in columns} for line in bill.lines],
            "gaps": [
                {"node": gap.node, "devices": gap.devices, "from": _iso(gap.start), "to": _iso(gap.end)}
                for gap in bill.gaps
            ],
            "warnings": warnings,
        }
    )


def _draw(bill: Bill, columns: list[str], wide: bool) -> str:
    shown = [name for name in columns if wide or name != "vendor"]
    lines = [line if wide else line._replace(model=short_model(line.model)) for line in bill.lines]
    cells = [[getattr(line, name) for name in shown] for line in lines]
    rows = [[f"{cell:.2f}" if isinstance(cell, float) else cell for cell in row] for row in cells]
    return table([name.removesuffix("_hours").upper() for name in shown], rows, wide=wide)


def _warn(bill: Bill, prometheus: Prometheus) -> None:
    """Says on standard error why the bill may be short."""
    for warning in sorted(prometheus.warnings):
        log.warning("Prometheus warns: %s", printable(warning, 300))
    longest = sorted(bill.gaps, key=lambda gap: gap.start - gap.end)[:_MOST_GAPS]
    for gap in sorted(longest):
        log.warning("no ready daemon was scraped for %s from %s to %s", gap.node, _iso(gap.start), _iso(gap.end))
    if bill.gaps:
        log.warning(
            "gaps in the data: %d, all listed by -o json. A pod that was seen on both sides of a gap no longer than "
            "--max-gap is billed for it as estimated hours; other time in a gap may be missing from the bill",
            len(bill.gaps),
        )
