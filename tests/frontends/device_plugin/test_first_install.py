"""A new install offers no more than the operator meant."""

import json

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.support.pods import GPU, cards

REGISTER = "hami.io/node-nvidia-register"
HAMI = ["hami-scheduler-device"], ["hami-device-plugin", "hami-device-node-config"]
DEVICE, NODE = "device-config.yaml", "config.json"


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


def mount(node, device, per_node, *files):
    """Makes the folders of optional ConfigMaps, with an empty config in each of `files`, and returns their flags."""
    flags = {"--config-file": device, "--node-config-file": per_node}
    for name in (*device, *per_node):
        (node.folder / name).mkdir()
    for file in files:
        node.write(file, "{}")
    return [f"{flag}={','.join(str(node.folder / name) for name in names)}" for flag, names in flags.items() if names]


@pytest.mark.parametrize(
    ("folders", "files", "kind"),
    [
        (HAMI, [], "device"),
        (HAMI, [f"hami-device-node-config/{NODE}"], "device"),
        (([], HAMI[1]), [], "node"),
        ((["mine"], HAMI[1]), [f"mine/{DEVICE}"], "node"),
        ((["hami"], HAMI[1]), [f"hami/{DEVICE}"], "node"),
        ((["mine", *HAMI[0]], HAMI[1]), [f"mine/{DEVICE}"], "node"),
        ((HAMI[0], ["misspelt"]), [f"hami-scheduler-device/{DEVICE}"], "node"),
    ],
)
def test_an_empty_mount_stops_it_with_the_remedy_where_no_plugin_ever_ran(scene, folders, files, kind):
    node = scene("pcie")
    said = held_back(node, *mount(node, *folders, *files))
    assert (f"--set configMaps.{kind}=NAME" in said, REGISTER in node.annotations) == (True, False)


@pytest.mark.parametrize(
    ("folders", "files", "flags"),
    [
        (HAMI, [f"hami-scheduler-device/{DEVICE}"], []),  # HAMi with its own plugin switched off
        ((["mine"], ["nodes"]), [f"mine/{DEVICE}", f"nodes/{NODE}"], []),
        ((["mine"], []), [f"mine/{DEVICE}"], []),
        (([], []), [], []),
        (HAMI, [], ["--allow-widening"]),
        (HAMI, [], ["--scheduler=volcano"]),
    ],
)
def test_it_serves_with_what_the_installer_stated_and_asks_for_no_config_map(scene, folders, files, flags):
    node, paths = scene("pcie"), []
    node.api.intercept = lambda method, path, token: paths.append(path)
    daemon = node.start(node.limiters, *mount(node, *folders, *files), *flags)
    assert daemon.get("/readyz")[0] == 200
    assert paths
    assert not [path for path in paths if "configmaps" in path]


def test_it_serves_once_the_mount_is_filled_even_with_built_in_values(scene):
    node = scene("pcie")
    daemon = node.start(node.limiters, *mount(node, *HAMI), ready=False)
    wait_for(lambda: "there is no device config" in daemon.get("/readyz")[1])
    node.write(f"hami-scheduler-device/{DEVICE}", "{}")
    node.wait_healthy(GPU, 80)


def test_a_node_that_has_served_is_not_stopped_by_empty_mounts(scene):
    node = scene("pcie")
    daemon = node.start(node.limiters)
    node.wait_healthy(GPU, 80)
    daemon.stop()
    node.start(node.limiters, *mount(node, *HAMI))
    node.wait_healthy(GPU, 80)


def test_a_register_of_other_hardware_is_no_objection(scene):
    node = scene("pcie")
    node.annotate({REGISTER: json.dumps([{"id": "GPU-replaced", "count": 1, "devmem": 100}])})
    node.start(node.limiters)
    assert len(node.registered(REGISTER)) == 8
