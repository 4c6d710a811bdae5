"""The driver's figures and use outside a share, from the daemon's routes to `top`."""

import json

from hami_plugin.simulation.stage import wait_for
from tests.daemon.test_usage import cache, series
from tests.support.pods import cards, gpu_pod, pod
from tests.support.regions import MIB, Region


def start_process(node, pid, pod_name, mib, card=0):
    """Adds a process to the driver's listing and to the host's /proc. Without a pod's name it is the host's."""
    node.add_process(pid, pod_name)
    with node.machine.edit() as state:
        state["nvidia"]["devices"][card]["processes"].append({"pid": pid, "mib": mib, "busy": 20})


def by_pod(found, name):
    return {labels["pod"]: value for labels, value in found.get(f"hami_plugin_container_{name}", ())}


def test_the_driver_beats_the_limiters_file_and_top_shows_every_kind_of_outside_use(scene, cli):
    node = scene("t4")
    daemon = node.start(node.limiters)
    (card,) = cards(node.machine)
    for name in ("liar", "killed"):
        Region(cache(node, gpu_pod(name, (card, 3840, 0))), [card], [(1, [1000], 25)])
    node.bind(pod("stray", {}))
    for pid, name, mib in ((11, "liar", 6000), (12, "stray", 900), (13, None, 2000)):
        start_process(node, pid, name, mib)
    wait_for(lambda: all(map(node.events, ("ShareExceeded", "UnallocatedUse", "HostProcess"))))
    assert "(PID 13) use 2000 MiB" in node.events("HostProcess")[0]

    answer = cli("top", f"--url={daemon.address}", "-o", "json").json
    total = {"pods": 2, "devices": 0.5, "memory_bytes": 7680 * MIB, "memory_used_bytes": 6000 * MIB}
    assert answer["namespaces"] == [{"namespace": "default", **total}]
    found = series(daemon)
    assert by_pod(found, "memory_used_bytes") == {"liar": 6000 * MIB, "killed": 0}
    assert by_pod(found, "cores_used_ratio") == {"liar": 0.2, "killed": 0}
    assert (by_pod(found, "share_exceeded"), by_pod(found, "unallocated_use")) == ({"liar": 1}, {"stray": 1})
    labels = {"vendor": "nvidia", "device": card}
    assert found["hami_plugin_device_host_processes"] == found["hami_plugin_device_processes_listed"] == [(labels, 1)]
    shown = cli("top", f"--url={daemon.address}").out
    rows = [line.split()[:3] for line in shown.splitlines()]
    assert ["default", "2", "0.50"] in rows and ["HostProcess", "PID", "13"] in rows
    assert ["ShareExceeded", "default/liar", "main"] in rows and ["UnallocatedUse", "default/stray", "main"] in rows
    assert (max(map(len, shown.splitlines())) <= 80, "not checked" in shown) == (True, False)
    assert "OUTSIDE" not in cli("top", f"--url={daemon.address}", "-n", "other").out

    wait_for(lambda: "UnallocatedUse" in node.annotations.get("hami-plugin.io/outside-use", ""))
    with node.machine.edit() as state:
        state["own_pid_namespace"] = True
    wait_for(lambda: "hami-plugin.io/outside-use" not in node.annotations)
    assert "were not listed on node-1" in cli("top", f"--url={daemon.address}").out
    assert by_pod(series(daemon), "memory_used_bytes") == {"liar": 1000 * MIB, "killed": 1000 * MIB}


def test_a_mig_instance_with_no_process_is_idle(scene):
    node = scene("a100-single")
    node.machine.call("nvidia-smi", ["-i", "0", "-mig", "1"])
    for start in (0, 4):
        assert node.machine.call("nvidia-smi", ["mig", "-i", "0", "-cgi", f"9:{start}", "-C"]).status == 0
    daemon = node.start("--mig-strategy=mixed", "--scheduler=none")
    for name in ("busy", "idle"):
        node.run(pod(name, {"nvidia.com/mig-3g.20gb": 1}))
    start_process(node, 11, "busy", 6000)
    wait_for(lambda: by_pod(series(daemon), "memory_used_bytes") == {"busy": 6000 * MIB, "idle": 0})
    assert "idle" in by_pod(series(daemon), "idle_seconds")


def test_requests_cause_no_cli_call(scene):
    node = scene("t4")
    daemon = node.start(node.limiters, "--poll-interval=600")
    wait_for(lambda: json.loads(daemon.get("/usage")[1])["devices"][0]["processes_listed"])
    before = series(daemon)["hami_plugin_command_seconds"]
    daemon.get("/usage")
    assert series(daemon)["hami_plugin_command_seconds"] == before


def test_top_reads_what_an_earlier_release_saved(cli, tmp_path):
    container = {"namespace": "n", "pod": "p", "container": "c", "device": "d", "memory_bytes": MIB, "cores": 30}
    container |= dict.fromkeys(("memory_used_bytes", "busy_percent", "idle_seconds"))
    (tmp_path / "top.json").write_text(json.dumps({"nodes": [{"name": "a", "devices": [], "containers": [container]}]}))
    assert "-/30" in cli("top", "-f", tmp_path / "top.json").out
    (total,) = cli("top", "-f", tmp_path / "top.json", "-o", "json").json["namespaces"]
    assert (total["devices"], total["memory_bytes"], total["memory_used_bytes"]) == (None, MIB, None)
