"""`bill`'s input, output and connection. Its queries run on a real Prometheus in tests/cluster/test_bill.py."""

import contextlib
import csv
import ssl
import subprocess

import pytest

from hami_plugin.cli import bill as command
from hami_plugin.diagnostics.bill.queries import READY, UNREADY, Device, Holder, Span
from tests.support.clusters import Recorder

HOUR = 3600
MONTH = "--month=1970-01"


@pytest.fixture
def bill(cli, monkeypatch):
    """Runs the command on one device's history and one pod's, given in hours."""

    def run(reported, held, *flags, model="T4"):
        def spans(given):
            return [Span(int(start * HOUR), int(end * HOUR), value) for start, end, value in given]

        for name, answer in {
            "devices": {Device("node", "nvidia", "0", model): spans(reported)},
            "holders": {Holder("node", "nvidia", "0", "team", "pod", "main"): spans(held)},
            "used_seconds": {},
            "measured_seconds": {},
        }.items():
            monkeypatch.setattr(command.History, name, lambda *_, answer=answer: answer)
        return cli("bill", "--prometheus=http://127.0.0.1", *flags)

    return run


@pytest.mark.parametrize(
    ("reported", "flag", "estimated", "gaps"),
    [
        ([(0, 744, READY)], "--max-gap=1h", 0, 0),
        ([(0, 2, READY), (3, 744, READY)], "--max-gap=1h", 0.25, 1),
        ([(0, 2, READY), (2, 3, UNREADY), (3, 744, READY)], "--max-gap=1h", 0.25, 1),
        ([(0, 2, READY), (3, 744, READY)], "--max-gap=59m", 0, 1),
        ([(0, 2, READY), (2.5, 744, READY)], "--max-gap=1h", 0, 1),
        ([(1, 4, READY)], "--max-gap=1h", 0, 2),
    ],
)
def test_an_absence_is_billed_only_if_a_short_gap_explains_it(bill, reported, flag, estimated, gaps):
    result = bill(reported, [(1, 2, 0.5), (3, 4, 0.25)], MONTH, flag, "-o", "json")
    (line,) = result.json["lines"]
    assert (line["held_hours"], line["estimated_hours"], line["used_hours"]) == (0.75 + estimated, estimated, None)
    assert (len(result.json["gaps"]), f"gaps in the data: {gaps}," in result.err) == (gaps, bool(gaps))


def test_the_period_is_a_month_or_two_times_and_ends_no_later_than_now(bill):
    def period(*flags):
        answer = bill([(0, 10**6, READY)], [], *flags, "-o", "json").json
        return answer["from"], answer["to"]

    assert period("--month=2024-12") == ("2024-12-01T00:00:00Z", "2025-01-01T00:00:00Z")
    assert period("--from=2024-02-01", "--to=2024-02-02T08:00+01:00")[1] == "2024-02-02T07:00:00Z"
    assert period("--from=2024-02-01", "--to=2999-01-01", "--scrape-interval=1d")[1] < "2999"


@pytest.mark.parametrize("model", ["=1+1", "+1", "-1", "@SUM(1)", " =1", 'a;"=1', "\t=1", "a\r=1", "a,=1"])
def test_no_cell_of_the_csv_is_a_formula(bill, model):
    text = bill([(0, 744, READY)], [(1, 2, 0.5)], MONTH, "-o", "csv", model=model).out
    header, row = csv.reader(text.splitlines())
    assert dict(zip(header, row, strict=True)).items() >= {("held_hours", "0.500000"), ("used_hours", "")}
    assert not [part for part in row[2].split(";") if part.lstrip(' \t"').startswith(tuple("=+-@"))]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", "give the period"),
        (f"{MONTH} --to=2024-01-01", "give the period"),
        ("--month=march", "such as 2026-03"),
        ("--from=0001-01-01T00:00+01:00", "a date such as"),
        ("--from=2024-02-01 --to=2024-01-01", "before its end"),
        ("--from=1990-01-01", "bill it in parts"),
        (f"{MONTH} --scrape-interval=0s", "at least 1s"),
        (f"{MONTH} --match=a}}+b{{", "label matchers"),
        (f"{MONTH} --prometheus=http://me:secret@127.0.0.1", "without credentials"),
        (f"{MONTH} --prometheus-user=me", "give either"),
        (f"{MONTH} --prometheus-token-file=/nonexistent", "cannot be read"),
        (f"{MONTH} --prometheus-token-file={__file__}", "one token"),
        (f"{MONTH} --prometheus-ca-file={__file__}", "PEM"),
        (MONTH, "retention"),
    ],
)
def test_bad_input_names_the_remedy(bill, flags, said):
    result = bill([], [], *flags.split())
    assert (result.status, result.out, said in result.err, "secret" in result.err) == (2, "", True, False)


def test_credentials_go_only_to_a_trusted_server_and_follow_no_redirect(cli, tmp_path):
    certificate, key, secret = tmp_path / "cert", tmp_path / "key", tmp_path / "secret"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    secret.write_bytes(b"\xef\xbb\xbfword\r\n")
    with contextlib.closing(Recorder(tls)) as server:
        plain = "bill", MONTH, f"--prometheus={server.url}/prefix/"
        trusting, token = (*plain, f"--prometheus-ca-file={certificate}"), f"--prometheus-token-file={secret}"
        assert "--prometheus-ca-file" in cli(*plain, token).err
        server.answers += [(401, {}), (302, {"Location": "/login"})]
        assert "refused access (401)" in cli(*trusting, token).err
        assert "answered 302: '/login'" in cli(*trusting, token).err
        basic = "--prometheus-user=me", f"--prometheus-password-file={secret}"
        assert "does not answer as Prometheus" in cli(*trusting, *basic).err
        assert server.tokens == ["Bearer word", "Bearer word", "Basic bWU6d29yZA=="]
        assert server.requests[0].path.startswith("/prefix/api/v1/query?")
