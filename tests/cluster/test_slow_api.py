"""The promises, while the daemon's link to the API server is throttled, slow, behind or cut."""

import base64
import itertools
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.cluster.node import control
from tests.cluster.test_nvidia import limits
from tests.support.pods import GPU, LOCK, cards, container, gpu_assignment, gpu_pod, pod, segment
from tests.support.stage import patched

REGISTER = "hami.io/node-nvidia-register"


@pytest.fixture
def link(node):
    proxy = node.proxy()
    node.daemon = node.start("a100", proxy.argument, "--cleanup-grace=0")
    node.cards = cards(node.machine)
    node.wait_allocatable(GPU, 80)
    return proxy


def recorded(node, name):
    return node.pod_annotations(name)["hami.io/bind-phase"] == "success"


@pytest.mark.every_kubelet
def test_a_replaced_pod_gets_its_own_share_while_requests_are_throttled_and_the_watch_lags(node, link):
    link.watch_lag = 4
    assert limits(node.run(gpu_pod("web-0", (node.cards[0], 30000, 0))))[:2] == [node.cards[0], "30000m"]
    link.throttle(lag=4)
    node.force_delete("web-0")
    assert limits(node.run(gpu_pod("web-0", (node.cards[1], 1000, 0))))[:2] == [node.cards[1], "1000m"]


def test_a_replaced_pod_is_refused_in_an_outage_rather_than_given_the_old_share(node, link):
    link.watch_lag = 60
    node.run(gpu_pod("web-0", (node.cards[0], 30000, 0)))
    link.fail()
    node.delete("web-0")
    assert "did not confirm which pod it is" in node.refusal(gpu_pod("web-0", (node.cards[1], 1000, 0)))


def test_a_pod_that_was_replaced_before_the_kubelet_saw_it_leaves_no_share_behind(node, link):
    """No record on the node knows the first uid, so only the watch can tell."""
    control("stop-kubelet")
    node.bind(gpu_pod("web-0", (node.cards[0], 30000, 0)))
    time.sleep(0.5)
    link.throttle(lag=9)
    node.force_delete("web-0")
    node.bind(gpu_pod("web-0", (node.cards[1], 1000, 0)))
    control("restart-kubelet")
    assert limits(node.seen("web-0"))[:2] == [node.cards[1], "1000m"]


def test_a_pod_deleted_while_a_list_is_in_flight_stays_deleted(node, link):
    node.run(gpu_pod("old", (node.cards[0], 30000, 0)))
    link.reply_delay = lambda method, path: 6 if "/pods?" in path else 0
    listed = len(link.requests)
    node.bind(gpu_pod("new", (node.cards[0], 20000, 0)))  # the conflict makes the daemon list the pods
    wait_for(lambda: any("/pods?" in path for _, _, path in link.requests[listed:]), "the list")
    time.sleep(0.3)
    node.force_delete("old")
    assert limits(node.seen("new"))[1] == "20000m"
    time.sleep(7)
    allocated = f'memory_allocated_bytes{{device="{node.cards[0]}",vendor="nvidia"}}'
    (line,) = [line for line in node.daemon.get("/metrics")[1].splitlines() if allocated in line]
    assert float(line.split()[-1]) == 20000 << 20
    wait_for(lambda: len(list(Path("/usr/local/vgpu/containers").iterdir())) == 1, "the old cache folder to go")


def test_a_throttled_daemon_serves_from_the_watch_and_heeds_retry_after(node, link):
    link.throttle(lag=4)
    link.retry_after = 3
    asked = len(link.requests)
    assert limits(node.run(gpu_pod("p", (node.cards[2], 500, 0))))[:2] == [node.cards[2], "500m"]
    reads = [at for at, method, path in link.requests[asked:] if method == "GET" and "/pods" in path]
    assert len(reads) > 1
    assert all(later - earlier >= 3 for earlier, later in itertools.pairwise(reads))
    link.heal()
    wait_for(lambda: recorded(node, "p"), "the outcome")


def test_a_pod_is_served_when_every_request_takes_five_seconds(node, link):
    link.slow_down(5, lag=5)
    node.annotate({LOCK: "2026-01-01T00:00:00Z,default,p"})
    assert limits(node.run(gpu_pod("p", (node.cards[2], 500, 0))))[:2] == [node.cards[2], "500m"]
    wait_for(lambda: recorded(node, "p") and LOCK not in node.annotations(), "the outcome and the lock")


def slow_webhook(node, seconds):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            time.sleep(seconds)
            answer = json.dumps(review | {"response": {"uid": review.pop("request")["uid"], "allowed": True}})
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n" + answer.encode())

    server, context = ThreadingHTTPServer(("127.0.0.1", 0), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(node.cluster_dir / "pki/cert.pem", node.cluster_dir / "pki/key.pem")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    node.cleanups.callback(server.shutdown)
    authority = base64.b64encode((node.cluster_dir / "pki/cert.pem").read_bytes()).decode()
    webhook = {
        "name": "slow.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"url": f"https://127.0.0.1:{server.server_port}/", "caBundle": authority},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes", "pods"]}],
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"}
    node.apply(kind | {"metadata": {"name": "slow"}, "webhooks": [webhook]})
    time.sleep(1)


def test_writes_land_through_an_admission_webhook_that_takes_five_seconds(node):
    # This cluster's kubelet reports every second, and each report would make the server start a patch over.
    settings = node.cluster_dir / "kubelet.yaml"
    usual = settings.read_text()
    settings.write_text(usual + "nodeStatusReportFrequency: 5m\n")
    node.cleanups.callback(settings.write_text, usual)
    node.restart_kubelet()
    slow_webhook(node, 5)
    node.start("t4")
    assert node.registered(REGISTER)[0]["count"] == 10
    node.run(gpu_pod("p", (cards(node.machine)[0], 500, 0)))
    wait_for(lambda: recorded(node, "p"), "the outcome")


def test_an_outcome_outlives_a_restart_and_a_denied_one_holds_up_no_other(node, link):
    link.status = lambda method, path: 403 if method == "PATCH" and "/pods/" in path else None
    for name in ("denied", "late"):
        node.annotate({LOCK: f"2026-01-01T00:00:00Z,default,{name}"})
        node.run(gpu_pod(name, (node.cards[0], 500, 0)))
        assert (recorded(node, name), LOCK in node.annotations()) == (False, False)
    node.daemon.stop(kill=True)
    link.status = lambda method, path: 403 if method == "PATCH" and path.endswith("/pods/denied") else None
    node.start(None, link.argument)
    wait_for(lambda: recorded(node, "late"), "the second pod's outcome")
    assert "cannot be written to its annotations" in node.events("OutcomeNotRecorded")[0]
    link.heal()
    wait_for(lambda: recorded(node, "denied"), "the first pod's outcome")


def test_denied_events_and_a_denied_register_are_reported(node):
    link = node.proxy()
    link.status = lambda method, path: 403 if method == "POST" else None
    daemon = node.start("t4", link.argument)
    wait_for(lambda: "Node Events are lost" in node.log, "the warning")
    link.status = lambda method, path: 403 if method == "PATCH" else None
    node.annotate({REGISTER: None})
    assert "ClusterRole" in wait_for(lambda: node.events("NodeUpdateDenied"))[0]
    assert daemon.get("/readyz")[0] == 503


def test_a_score_table_too_large_for_the_node_does_not_block_the_register(node):
    machine = node.simulate("a100")
    with machine.edit() as state:
        gpus = state["nvidia"]["devices"]
        gpus += [
            gpu | {"uuid": gpu["uuid"][:-4] + "ffff", "bus": f"00000000:{0x91 + i:02X}:00.0", "minor": 8 + i}
            for i, gpu in enumerate(gpus)
        ]
        state["nvidia"]["links"] = [["X" if a == b else "NV12" for b in range(16)] for a in range(16)]
    for index in map(str, range(16)):
        machine.call("nvidia-smi", ["-i", index, "-mig", "1"])
        for _ in range(7):
            machine.call("nvidia-smi", ["mig", "-i", index, "-cgi", "19", "-C"])
    node.annotate({"hami.io/node-nvidia-score": "[]"})
    node.start(None, "--mig-strategy=single")
    assert len(node.registered(REGISTER)) == 112
    assert "hami.io/node-nvidia-score" not in node.annotations()
    assert "256 KiB" in wait_for(lambda: node.events("AnnotationLeftOut"))[0]


def test_a_static_pod_is_told_that_it_is_one(node):
    settings = node.cluster_dir / "kubelet.yaml"
    usual = settings.read_text()
    (node.folder / "static").mkdir()
    settings.write_text(f"{usual}staticPodPath: {node.folder}/static\n")
    node.cleanups.callback(settings.write_text, usual)
    node.restart_kubelet()
    node.start("t4")
    node.write("static/pod.json", pod("fixed", {GPU: 1}))
    wait_for(lambda: "default/fixed-node-1 is a static pod" in node.log, "the refusal")
    assert "probably deleted" not in node.log


def test_an_init_container_that_runs_again_is_named_as_the_cause(node):
    node.start("t4", "--allocate-timeout=3")
    card = cards(node.machine)[0]
    init = container({GPU: 1}, "init")
    init["command"] = ["sh", "-c", "test -e /kept/ran && sleep 600; touch /kept/ran"]
    init["volumeMounts"] = [{"name": "kept", "mountPath": "/kept"}]
    keys = gpu_assignment("".join(segment("NVIDIA", (card, memory, 0)) + ";" for memory in (12000, 1000)))
    volumes = [{"name": "kept", "emptyDir": {}}]
    node.run(pod("first", {GPU: 1}, init=[init], annotations=keys, volumes=volumes, restartPolicy="Always"))
    node.restart_kubelet(reboot=True)
    wait_for(lambda: "running" in node.pod("first")["status"]["initContainerStatuses"][0]["state"], "the rerun", 90)
    refusal = node.refusal(gpu_pod("second", (card, 8000, 0)))
    assert "init container init of default/first, which runs again" in refusal
    assert "did not come from the scheduler" not in refusal


def test_a_watch_with_nothing_to_tell_is_not_taken_for_a_lost_one(node):
    impatient = patched("import hami_plugin.kube.informer as informer", "informer.SILENCE_SECONDS = 1")
    proxy = node.proxy()
    daemon = node.start("t4", proxy.argument, launcher=impatient)
    proxy.requests.clear()
    wait_for(lambda: sum("/pods?" in path for _, _, path in proxy.requests) >= 2, "a list after each of two silences")
    assert "lost the watch" not in node.log
    proxy.status = lambda method, path: 500 if "/pods?" in path else None
    wait_for(lambda: daemon.get("/readyz")[0] == 503, "a silence after which the list fails")
