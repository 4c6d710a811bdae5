import contextlib
import shutil

import pytest

from hami_plugin.simulation.machine import Machine
from hami_plugin.simulation.profiles import PROFILES
from hami_plugin.simulation.stage import wait_for
from tests.support.other_plugin import OtherPlugin
from tests.support.pods import B3, GPU, LOCK, chips


@pytest.mark.parametrize("profile", [name for name in PROFILES if name not in ("gb10", "ryzen-display")])
def test_every_profile_is_discovered_without_a_problem(cli, profile):
    unlike_hamis_table = profile in ("310p3-duo", "950pr")
    scheduler = "none" if unlike_hamis_table else "hami"
    found = cli("discover", "-o", "json", "--simulate", profile, "--scheduler", scheduler, "--amd-shares").json
    assert found["problems"] == []
    keys = {
        "vendor",
        "id",
        "index",
        "model",
        "memory_mib",
        "cores",
        "shares",
        "healthy",
        "bus_id",
        "numa_node",
        "links",
    }
    assert all(device.keys() >= keys and device["healthy"] for device in found["devices"])
    partitioned = {device["id"].rpartition("-p")[0] for device in found["devices"]}
    assert all(device["shares"] or device["id"] in partitioned for device in found["devices"])


def test_discover_draws_the_links_and_their_groups(cli):
    drawn = cli("discover", "--simulate", "910a").out
    assert "Groups that bypass PCIe: 0-3 | 4-7" in drawn
    assert ["4", *["SYS"] * 4, "X", *["HCCS"] * 3] in [line.split() for line in drawn.splitlines()]


def test_a_recording_of_real_processes_replays_the_same_elsewhere(cli, tmp_path, monkeypatch):
    assert (
        cli(
            "simulate", tmp_path / "machine", "--profile=dgx1", "--fault=nvidia:2=ecc", f"--install={tmp_path}/bin"
        ).status
        == 0
    )
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    recorded = cli("discover", "-o", "json", "--vendors=nvidia", "--record", tmp_path / "recording").json
    shutil.rmtree(tmp_path / "machine")
    assert cli("discover", "-o", "json", "--replay", tmp_path / "recording").json == recorded
    assert [device["healthy"] for device in recorded["devices"]].index(False) == 2
    assert "is not a recording" in cli("discover", "--replay", tmp_path).err


def test_a_recording_holds_the_files_that_were_read(cli, tmp_path):
    recorded = cli("discover", "-o", "json", "--simulate=mixed", "--record", tmp_path / "recording").json
    assert cli("discover", "-o", "json", "--replay", tmp_path / "recording").json == recorded


def test_only_the_main_listing_is_essential(cli, tmp_path):
    with Machine.create(tmp_path / "machine", "910b3+a100").edit() as state:
        state["refused"] = ["-t", "-m", "-x", "remapped-rows"]
    found = cli("discover", "-o", "json", f"--simulate={tmp_path}/machine").json
    assert [device["shares"] for device in found["devices"]] == [4] * 8 + [10] * 8
    assert {problem["code"] for problem in found["problems"]} == {"QueryFailed", "PhysicalIdsAssumed"}


def test_a_machine_without_devices_says_where_it_looked(cli, tmp_path):
    result = cli("discover", "--host-root", tmp_path)
    assert result.status == 1
    assert all(
        words in result.out for words in ("/usr/local/Ascend/driver/tools", "/opt/aws/neuron/bin", "--host-root")
    )


def test_doctor_names_each_fix_and_changes_nothing(cli, scene):
    node = scene("t4")
    node.api.intercept = lambda method, path, token: 403
    with contextlib.closing(OtherPlugin(node.kubelet.plugins, "nvidia-gpu.sock", GPU, ["card"])):
        result = cli("doctor", "-o", "json", *node.arguments, f"--config-file={node.write('c.yaml', 'nvidia: {}')}")
    faults = {check["name"]: check["message"] for check in result.json["checks"] if check["status"] == "fault"}
    assert (result.status, set(faults)) == (1, {"nvidia LimiterMissing", "rival", "API access"})
    assert "--limiter-source" in faults["nvidia LimiterMissing"]
    assert not list(node.host_root.iterdir())
    assert not (node.folder / "state").exists()
    node.kubelet.stop()
    assert "--kubelet-dir" in cli("doctor", *node.arguments).out


def test_cleanup_refuses_while_any_plugin_serves_and_then_removes_only_ours(cli, scene):
    node = scene("910b3+inf2.24xlarge")
    theirs = {"hami.io/node-register-DCU": "[]", "hami.io/node-handshake-DCU": "Requesting_", LOCK: "x"}
    node.machine.set_fault("neuron", 0, "ecc")
    daemon = node.start("--neuron-fault-taint")
    wait_for(lambda: len(node.api.node["status"].get("conditions", ())) == 2)
    assert cli("cleanup", *node.arguments).status == 1
    daemon.stop()
    node.annotate(theirs)
    with contextlib.closing(OtherPlugin(node.kubelet.plugins, "unheard-of.sock", B3, ["chip"])):
        node.wait_healthy(B3, 1)
        assert f"still serves {B3}" in cli("cleanup", *node.arguments).out
    node.wait_healthy(B3, 0)
    assert "Would remove hami-vnpu-core" in cli("cleanup", "--dry-run", *node.arguments).out
    assert "hami-vnpu-core" in node.annotations
    assert cli("cleanup", *node.arguments).status == 0
    assert (node.annotations, node.api.node["spec"]["taints"], node.api.node["status"]["conditions"]) == (
        theirs,
        [],
        [],
    )


def test_a_removed_device_is_retired_on_request(cli, scene):
    node = scene("910b3")
    node.start()
    node.machine.set_fault("ascend", 7, "lost")
    node.wait_healthy(B3, 28)
    assert len(node.kubelet.devices[B3]) == 32
    assert "knows no device" in cli("cleanup", "--forget-device=typo", *node.arguments).err
    assert cli("cleanup", f"--forget-device={chips(node.machine)[7]}", *node.arguments).status == 0
    wait_for(lambda: len(node.kubelet.devices[B3]) == 28)


def test_the_demo_shows_shares_a_pod_above_its_share_and_a_repair(cli):
    result = cli("demo")
    rows = [line.split() for line in result.out.splitlines()]
    assert result.status == 0
    assert [row[1:] for row in rows if row[2:3] == ["vir05_1c_16g"]] == [["2", "vir05_1c_16g", "success"]] * 4
    assert ["inf1.6xlarge", "4", "16", "/dev/neuron1", "1"] in rows
    assert ["inf2.24xlarge", "6", "12", "/dev/neuron2", "1"] in rows
    assert [row[2:] for row in rows if row[:1] == ["notebook"]] == [["3000m", "30"]]
    assert ["ShareExceeded", "default/notebook"] in [row[:2] for row in rows]
    story = ["DeviceUnhealthy", "PodEvicted", "PodEvicted", "ResetStarted", "ResetFinished", "DeviceRepaired"]
    assert [row[0] for row in rows if row and row[0] in story] == story
    assert "Still running, on the other card: serving\n" in result.out
