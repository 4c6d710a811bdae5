import asyncio
import contextlib
import time

import psutil
import pytest

from hami_plugin.kube.kubelet import device_list
from hami_plugin.kube.kubelet.dra_socket import DraSocket
from hami_plugin.kube.kubelet.endpoint import Endpoint
from hami_plugin.kube.kubelet.service import list_message
from hami_plugin.model.list_size import encoded_size
from hami_plugin.simulation.stage import DaemonProcess, wait_for
from tests.support.other_plugin import OtherPlugin
from tests.support.pods import B3, CORE, GPU, VGPU, VGPU_MEMORY, ascend_pod, cards, chips, gpu_pod
from tests.support.stage import UNHURRIED, patched

REGISTER = "hami.io/node-register-Ascend910B3"


def test_every_resource_registers_again_however_often_the_kubelet_restarts(scene):
    node = scene("mixed")
    node.kubelet.stop()
    daemon = node.start(UNHURRIED, node.limiters, ready=False)
    for pause in (0.3, 0, 0.01, 0.05, 0.2, 0):
        node.kubelet.start()
        time.sleep(pause)
        node.kubelet.stop()
    node.kubelet.start()
    for resource, count in ((B3, 32), (CORE, 12), (GPU, 80)):
        node.wait_healthy(resource, count)
    assert daemon.process.poll() is None


@pytest.mark.parametrize("loss", ["stream", "socket"])
def test_a_lost_stream_or_socket_means_registering_again(scene, loss):
    node = scene("910b3")
    node.start(UNHURRIED)
    if loss == "stream":
        node.kubelet.end_streams()
    else:
        (node.kubelet.plugins / node.kubelet.connections[B3].endpoint).unlink()
    wait_for(lambda: len(node.kubelet.registrations) > 1 and len(node.kubelet.healthy(B3)) == 32)


@pytest.mark.parametrize("leaves", [0, 1], ids=["old", "new"])
def test_of_two_instances_the_survivor_ends_up_registered(scene, leaves):
    node = scene("910b3")
    daemons = [node.start(UNHURRIED), node.start(UNHURRIED)]
    time.sleep(1.3)
    assert (len(node.kubelet.registrations), node.events("RivalPlugin")) == (2, [])
    daemons[leaves].stop()
    wait_for(lambda: len(node.kubelet.registrations) > 2 and node.kubelet.healthy(B3))
    time.sleep(1.3)
    assert (node.kubelet.plugins / node.kubelet.connections[B3].endpoint).exists()
    assert node.env(ascend_pod("p", chips(node.machine)[1]))["ASCEND_VISIBLE_DEVICES"] == "1"


@pytest.mark.parametrize("socket", ["nvidia-gpu.sock", "unheard-of.sock"])
def test_a_rival_is_named_and_not_contested(scene, socket):
    node = scene("910b3+t4")
    with contextlib.closing(OtherPlugin(node.kubelet.plugins, socket, GPU, ["whole-card"])) as rival:
        node.wait_healthy(GPU, 1)
        daemon = node.start(UNHURRIED, node.limiters, ready=False)
        assert socket in wait_for(lambda: node.events("RivalPlugin"))[0]
        wait_for(lambda: REGISTER in node.annotations and node.kubelet.healthy(B3))
        assert socket in daemon.get("/readyz")[1]
        assert (sorted(node.kubelet.registrations), rival.streams) == ([B3, GPU], 1)
        assert "hami.io/node-nvidia-register" not in node.annotations
        assert not list(node.host_root.iterdir())
    daemon.wait_until_ready()
    assert node.env(gpu_pod("p", (cards(node.machine)[0], 100, 0)))["CUDA_DEVICE_MEMORY_LIMIT_0"] == "100m"


def test_a_rival_that_the_kubelet_has_dropped_is_not_waited_for_for_ever(scene):
    node = scene("910b3")
    with contextlib.closing(OtherPlugin(node.kubelet.plugins, "Ascend910B3.sock", B3, ["chip"])):
        node.kubelet.end_streams()
        node.start(
            UNHURRIED,
            launcher=patched("import hami_plugin.kube.kubelet.rivals as rivals", "rivals.DORMANT_SECONDS = 1"),
        )
        assert len(node.kubelet.healthy(B3)) == 32


def test_an_unrelated_plugin_is_no_rival(scene):
    node = scene("910b3")
    with contextlib.closing(OtherPlugin(node.kubelet.plugins, "rdma.sock", "example.com/rdma", ["nic"])):
        node.start(UNHURRIED).stop(kill=True)
        node.start(UNHURRIED)
        assert "Rival" not in node.log


@pytest.mark.parametrize(("profile", "factor"), [("t4", 1), ("pcie", 3), ("a100-80gb", 100)])
def test_the_lists_size_is_known_before_it_is_sent(bench, profile, factor):
    for resource in bench(profile, scheduler="volcano", gpu_memory_factor=factor).scan().resources:
        worst = (entry._replace(healthy=False) for entry in device_list.entries(resource, (), ()))
        assert encoded_size(resource) == list_message(worst).ByteSize()


def test_an_oversized_amount_stays_in_the_status_and_is_never_zero(scene):
    node = scene("a100-80gb")
    settings = node.write("config.json", {})
    arguments = "--scheduler=volcano", node.limiters, f"--node-config-file={settings}"
    daemon = node.start(*arguments)

    def capacity():
        return node.api.node["status"].get("capacity", {}).get(VGPU_MEMORY)

    wait_for(lambda: capacity() == "655360")
    node.api.patch("nodes", "node-1", {"status": {"capacity": {VGPU_MEMORY: None}}})
    wait_for(lambda: capacity() == "655360", "the repair")
    node.write("config.json", {"nodeconfig": [{"name": "node-1", "filterdevices": {"index": [*range(8)]}}]})
    node.wait_healthy(VGPU, 0)
    assert capacity() == "655360"
    daemon.stop()
    node.write("config.json", {})
    node.start(*arguments, "--gpu-memory-factor=100")
    wait_for(lambda: capacity() == str(8 * 819))
    assert VGPU_MEMORY not in node.kubelet.registrations


def test_registration_waits_for_no_api_server(scene):
    node = scene("910b3")
    node.api.intercept = lambda method, path, token: time.sleep(60)
    node.start(ready=False)
    node.wait_healthy(B3, 32)


def test_no_change_of_config_removes_an_id_that_a_pod_holds(scene):
    node = scene("t4")
    settings, card = node.write("config.json", {}), cards(node.machine)[0]
    node.start(node.limiters, f"--node-config-file={settings}")
    last = [node.run(gpu_pod(f"p{i}", (card, 100, 0)))[0] for i in range(5)][-1]
    for i in range(4):
        node.delete(f"p{i}")
    node.write("config.json", {"nodeconfig": [{"name": "node-1", "devicesplitcount": 2}]})
    wait_for(lambda: sorted(node.kubelet.healthy(GPU)) == [f"{card}-0", *last.ids])
    node.write("config.json", {"nodeconfig": [{"name": "node-1", "filterdevices": {"uuid": [card]}}]})
    wait_for(lambda: node.kubelet.healthy(GPU) == last.ids)
    assert not node.registered("hami.io/node-nvidia-register")[0].get("health")
    node.delete("p4")
    node.wait_healthy(GPU, 0)


def test_commands_calls_and_reconnects_leave_threads_and_descriptors_flat(scene, monkeypatch):
    node = scene("910b3")
    programs = node.folder / "bin"
    programs.mkdir()
    (programs / "npu-smi").write_text(
        f'#!/bin/sh\n[ "$*" = info ] && echo >>{programs}/calls && exec cat {programs}/info\n'
    )
    (programs / "npu-smi").chmod(0o755)
    (programs / "info").write_text(node.machine.call("npu-smi", ["info"]).stdout)
    monkeypatch.setenv("PATH", f"{programs}:/usr/bin:/bin")
    mapped = node.write("nodes.yaml", {"nodes": [{"name": "node-1", "physicalIds": {f"{i}/0": i for i in range(8)}}]})
    real_commands = [each for each in node.arguments if not each.startswith(("--simulate", "--host-root", "--poll"))]
    arguments = [*real_commands, "--vendors=ascend", "--poll-interval=0.1", f"--node-config-file={mapped}"]
    quick = patched("import hami_plugin.kube.kubelet.endpoint as endpoint", "endpoint._LONGEST_BACK_OFF = 0")
    node.daemons.append(daemon := DaemonProcess(arguments, node.folder / "log", quick))
    daemon.wait_until_ready()
    process, samples = psutil.Process(daemon.process.pid), []
    for round_ in range(120):
        node.kubelet.end_streams()
        node.wait_healthy(B3, 32)
        assert node.env(ascend_pod("p", f"Ascend910B3-{round_ % 8}"))["ASCEND_VISIBLE_DEVICES"] == str(round_ % 8)
        node.delete("p")
        samples.append((process.num_threads(), process.num_fds()))
    assert len((programs / "calls").read_text()) > 20
    for early, late in zip(zip(*samples[10:30], strict=True), zip(*samples[-20:], strict=True), strict=True):
        assert min(late) <= max(early) + 3


@pytest.mark.parametrize("front_end", ["device plugin", "dra"])
def test_a_server_that_is_given_up_as_it_starts_leaves_no_socket_and_no_error(scene, caplog, front_end):
    folder = scene("t4").kubelet.plugins

    async def always():
        return True

    async def give_up():
        if front_end == "dra":
            serving = asyncio.create_task(DraSocket("driver", "pool", folder, 1, None, None).keep_open())
        else:
            serving = asyncio.create_task(Endpoint(GPU, True, folder, 1, None, always).run())
        await asyncio.sleep(0)
        assert len(list(folder.glob("hami-plugin-*"))) == 1
        serving.cancel()
        await asyncio.wait([serving])
        return serving.cancelled(), list(folder.glob("hami-plugin-*"))

    assert (asyncio.run(give_up()), caplog.text) == ((True, []), "")


def test_a_resource_that_the_kubelet_drops_late_after_a_handover_is_registered_again(scene):
    node = scene("t4")
    old = node.start(node.limiters)
    node.start(node.limiters)
    time.sleep(1)  # the new daemon looks twice a second who else is there
    old.stop()
    node.wait_healthy(GPU, 10)
    del node.kubelet.connections[GPU]  # its stream stays open
    node.wait_healthy(GPU, 10)


def test_the_kubelets_count_is_checked_only_after_a_handover(scene):
    node = scene("t4")
    checked = node.folder / "checked"
    launcher = patched(
        "import pathlib, hami_plugin.frontends.device_plugin.endpoints as endpoints",
        f"async def note(*_): pathlib.Path({str(checked)!r}).touch()",
        "endpoints.Endpoints.register_dropped = note",
    )
    old = node.start(node.limiters)
    node.start(node.limiters, launcher=launcher)
    time.sleep(1.5)
    assert not checked.exists()
    old.stop()
    wait_for(checked.exists)
