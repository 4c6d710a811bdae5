"""The daemon's HTTP port: its routes, and its work going on under slow, large and many requests."""

import contextlib
import http.client
import json
import resource
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hami_plugin.simulation.stage import wait_for
from tests.daemon.test_usage import cache, without_listings
from tests.support.pods import GPU, cards, container, gpu_assignment, gpu_pod, pod, segment
from tests.support.regions import MIB, Region
from tests.support.stage import UNHURRIED, patched

OK = (200, "ok\n")
UNFINISHED = b"GET /healthz HTTP/1.1\r\nHost: node\r\n"
PATIENT = "from hami_plugin.daemon import connections; connections._LIFETIME_SECONDS = 600"


@pytest.fixture
def connect():
    """Opens a connection to a daemon, sends some bytes, and keeps it open to the end of the test."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with contextlib.ExitStack() as clients:

        def open_one(daemon, sent=b""):
            host, port = daemon.address.split(":")
            client = clients.enter_context(socket.create_connection((host, int(port)), 20))
            with contextlib.suppress(ConnectionError):
                client.sendall(sent)
            return client

        yield open_one
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def answer(client):
    """Everything that the daemon sends until it closes the connection."""
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while part := client.recv(1 << 16):
            received += part
    return received


def assert_at_work(node, daemon):
    """The kubelet's probes pass, a fault is noticed, the sound cards stay on offer, and a pod gets its share."""
    assert (daemon.get("/healthz"), daemon.get("/readyz")) == (OK, OK)
    offered = len(node.kubelet.healthy(GPU))
    node.machine.set_fault("nvidia", 0, "ecc")
    node.wait_healthy(GPU, offered - offered // len(cards(node.machine)))
    assert node.env(gpu_pod("fresh", (cards(node.machine)[1], 100, 0)))["CUDA_DEVICE_MEMORY_LIMIT_0"] == "100m"
    assert (daemon.get("/healthz"), daemon.get("/readyz")) == (OK, OK)


def test_routes_methods_and_bodies(scene):
    node = scene("t4")
    daemon = node.start(node.limiters, UNHURRIED)

    def ask(method, path, body=None, headers=()):
        with contextlib.closing(http.client.HTTPConnection(daemon.address, timeout=10)) as connection:
            connection.request(method, path, body, dict(headers))
            response = connection.getresponse()
            return response.status, response.read(), response.headers

    assert ask("GET", "/readyz?verbose")[:2] == ask("POST", "/healthz", b"x")[:2] == (200, b"ok\n")
    status, body, headers = ask("HEAD", "/healthz")
    assert (status, body, headers["Content-Length"]) == (200, b"", "3")
    assert ask("GET", "/")[:2] == (404, b"try /metrics, /usage, /healthz or /readyz\n")
    assert ask("DELETE", "/healthz")[0] == 501
    _, body, headers = ask("GET", "/metrics", headers={"Authorization": "Bearer " + "x" * 8000})
    assert b"\nhami_plugin_ready 1" in body
    assert headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
    assert json.loads(ask("GET", "/usage")[1])["name"] == "node-1"


def test_1100_slow_clients_lock_out_no_probe_and_no_pod(scene, connect):
    node = scene("a100")
    daemon = node.start(node.limiters, UNHURRIED, launcher=patched(PATIENT))
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    for _ in range(1100):
        connect(daemon, UNFINISHED)
    assert_at_work(node, daemon)
    assert psutil.Process(daemon.process.pid).num_fds() < 256


def test_a_client_that_keeps_trickling_is_cut_off(scene, connect):
    node = scene("t4")
    daemon = node.start(node.limiters, UNHURRIED, launcher=patched(PATIENT.replace("600", "1")))
    client = connect(daemon, UNFINISHED + b"Slow: ")
    with pytest.raises(ConnectionError):
        for _ in range(200):
            client.sendall(b"x")
            time.sleep(0.05)


def test_forty_requests_with_huge_headers_are_dropped(scene, connect):
    node = scene("a100")
    daemon = node.start(node.limiters, UNHURRIED, launcher=patched(PATIENT))
    huge = UNFINISHED + b"".join(b"H%d: %s\r\n" % (number, b"x" * 65000) for number in range(98))
    clients = [connect(daemon, huge + b"\r\n") for _ in range(40)]
    assert_at_work(node, daemon)
    assert not [client for client in clients if b" 200 " in answer(client)]


def test_a_request_past_any_limit_is_refused_without_a_line_in_the_log(scene, connect):
    node = scene("t4")
    daemon = node.start(node.limiters, UNHURRIED)

    def with_headers(count, size):
        headers = b"".join(b"H%d: %s\r\n" % (number, b"x" * size) for number in range(count))
        return answer(connect(daemon, UNFINISHED + headers + b"\r\n"))

    assert with_headers(60, 400).endswith(b"\r\n\r\nok\n")
    assert b" 400 " in with_headers(65, 1)
    assert b" 400 " in with_headers(1, 17000)
    assert with_headers(10, 8000) == b""
    assert b" 400 " in answer(connect(daemon, b"\x16\x03\x01 TLS by mistake\r\n\r\n"))
    assert "ERROR" not in node.log


def gated_sampling(folder):
    """A launcher whose daemon samples only for /usage, notes each sample, and waits while the file `gate` exists."""
    return patched(
        "import asyncio, os",
        "from hami_plugin.node.usage import Meter",
        "sample = Meter.sample",
        "async def gated(self):",
        f"    with open('{folder}/samples', 'a') as file: file.write('.')",
        f"    while os.path.exists('{folder}/gate'): await asyncio.sleep(0.02)",
        "    await sample(self)",
        "Meter.sample, Meter.run = gated, lambda self: asyncio.Event().wait()",
    )


def test_twenty_clients_share_one_sample_of_500_containers(scene, connect):
    node = without_listings(scene("a100"))
    daemon = node.start(node.limiters, "--device-split-count=100", launcher=gated_sampling(node.folder))
    caches = cache(node, gpu_pod("first", (cards(node.machine)[2], 100, 0))).parent
    for number, card in enumerate(cards(node.machine)[3:] * 20):
        names = [f"c{position}" for position in range(5)]
        assignment = gpu_assignment((segment("NVIDIA", (card, 100, 0)) + ";") * 5)
        made = pod(f"p{number}", *(container({GPU: 1}, name) for name in names), annotations=assignment)
        uid = node.bind(made | {"status": {"phase": "Running", "startTime": "2026-01-01T00:00:00Z"}}).uid
        for name in names:
            (folder := caches / f"{uid}_{name}").mkdir()
            Region(folder, [card])
    wait_for(lambda: daemon.get("/metrics")[1].count("\nhami_plugin_container_memory_allocated") == 501, every=0.3)
    gate = node.write("gate", "")
    clients = [connect(daemon, b"GET /usage HTTP/1.0\r\n\r\n") for _ in range(20)]
    assert daemon.get("/healthz") == OK
    clients.pop(0).close()  # the first to ask must not take the sample with it
    gate.unlink()
    (body,) = {answer(client).partition(b"\r\n\r\n")[2] for client in clients}
    assert [row["memory_used_bytes"] for row in json.loads(body)["containers"]].count(100 * MIB) == 500
    assert (node.folder / "samples").read_text() == "."

    statuses, working = [], True

    def keep_asking():
        while working:
            statuses.append(daemon.get("/usage")[0])

    with ThreadPoolExecutor(20) as threads:
        for _ in range(20):
            threads.submit(keep_asking)
        try:
            wait_for(lambda: len(statuses) >= 20)
            assert_at_work(node, daemon)
        finally:
            working = False
    assert set(statuses) == {200}


def test_slow_clients_do_not_displace_a_request_that_waits_for_its_report(scene, connect):
    node = scene("t4")
    daemon = node.start(node.limiters, UNHURRIED, launcher=gated_sampling(node.folder))
    gate = node.write("gate", "")
    waiting = connect(daemon, b"GET /usage HTTP/1.0\r\n\r\n")
    for _ in range(300):
        connect(daemon, UNFINISHED)
    assert daemon.get("/healthz") == OK
    gate.unlink()
    assert b'"name": "node-1"' in answer(waiting)


def test_requests_that_wait_for_a_report_do_not_displace_a_probe(scene, connect):
    node = scene("t4")
    daemon = node.start(node.limiters, UNHURRIED, launcher=gated_sampling(node.folder))
    node.write("gate", "")
    for _ in range(200):
        connect(daemon, b"GET /usage HTTP/1.0\r\n\r\n")
    probe = connect(daemon)
    for _ in range(10):
        connect(daemon, b"GET /usage HTTP/1.0\r\n\r\n")
    assert daemon.get("/healthz") == OK
    probe.sendall(UNFINISHED + b"\r\n")
    assert answer(probe).endswith(b"ok\n")


@pytest.mark.parametrize("name", ["notes.txt", "x" * 108])
def test_a_probe_socket_that_cannot_be_made_is_refused(cli, tmp_path, name):
    (tmp_path / "notes.txt").touch()
    result = cli("config", f"--probe-socket={tmp_path / name}")
    assert (result.status, "at most 107 bytes that no other kind of file has" in result.err) == (2, True)


def test_the_probe_command_reaches_its_own_daemon_while_another_holds_the_port(scene):
    node = scene("t4")
    path = node.folder / "probe.sock"

    def probe(route):
        command = [sys.executable, "-m", "hami_plugin.daemon.probe", path, route]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    assert probe("/healthz") == (1, f"the daemon does not answer on {path}: No such file or directory\n")
    old = node.start(node.limiters, UNHURRIED)
    broken = f"--config-file={node.write('device-config.yaml', '{')}", f"--state-dir={node.folder}/new"
    for _ in range(2):  # the second finds the socket that the first left behind
        new = node.start(f"--listen={old.address}", f"--probe-socket={path}", *broken, ready=False)
        wait_for(lambda: probe("/healthz") == (0, "ok\n"), every=0.2)
        status, reasons = probe("/readyz")
        assert (status, "device-config.yaml" in reasons, old.get("/readyz")) == (1, True, OK)
        new.stop(kill=True)
