"""A new install offers no more than the operator meant."""

import json

from hami_plugin.simulation.stage import wait_for
from tests.support.pods import GPU, cards

REGISTER = "hami.io/node-nvidia-register"
PER_NODE = {"metadata": {"name": "vgpu-hami-device-plugin", "namespace": "hami-system"}, "data": {"config.json": "{}"}}


def leave_register(node, hidden=0, count=10, memory=23028):
    devices = [{"id": card, "count": count, "devmem": memory, "health": True} for card in cards(node.machine)[hidden:]]
    node.api.patch("nodes", "node-1", {"metadata": {"annotations": {REGISTER: json.dumps(devices)}}})
    return node.annotations[REGISTER]


def held_back(node, *arguments):
    daemon = node.start(node.limiters, *arguments, ready=False)
    said = wait_for(lambda: "nothing is offered" in (text := daemon.get("/readyz")[1]) and text)
    node.wait_healthy(GPU, 0)
    daemon.stop()
    return said


def test_it_stops_also_after_a_restart_until_it_has_the_previous_plugins_files(scene):
    node = scene("pcie")
    left = leave_register(node, hidden=1, count=4)
    for _ in range(2):
        assert "7 devices where this one would offer 8 and 4 shares a device" in held_back(node)
        assert node.annotations[REGISTER] == left
    entry = {"name": "*", "devicesplitcount": 4, "filterdevices": {"index": [0]}}
    daemon = node.start(
        node.limiters, f"--node-config-file={node.write('config.json', json.dumps({'nodeconfig': [entry]}))}"
    )
    node.wait_healthy(GPU, 28)
    daemon.stop()
    emptied = node.write("config.json", "{}")  # from here on the operator's changes count
    node.start(node.limiters, f"--node-config-file={emptied}")
    node.wait_healthy(GPU, 80)


def test_more_memory_is_wider_too_and_the_operator_can_allow_it(scene):
    node = scene("pcie")
    leave_register(node, memory=11000)
    assert "11000 of memory" in held_back(node)
    node.start(node.limiters, "--allow-widening")
    assert node.registered(REGISTER)[0]["devmem"] == 23028


def test_the_rights_of_an_older_manifest_are_enough(scene):
    node = scene("pcie")
    node.api.intercept = lambda method, path, token: 403 if "configmaps" in path else None
    node.start(node.limiters)
    assert len(node.registered(REGISTER)) == 8


def test_hamis_config_maps_under_another_name_stop_it_with_the_remedy(scene):
    node = scene("pcie")
    node.api.objects["configmaps"] = {"it": PER_NODE}
    remedy = "-n hami-system --set configMaps.node=vgpu-hami-device-plugin"
    assert (remedy in held_back(node), REGISTER in node.annotations) == (True, False)


def test_a_register_of_other_hardware_is_no_objection(scene):
    node = scene("pcie")
    node.annotate({REGISTER: json.dumps([{"id": "GPU-replaced", "count": 1, "devmem": 100}])})
    node.start(node.limiters)
    assert len(node.registered(REGISTER)) == 8
