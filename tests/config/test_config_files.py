"""Config files that vanish, move, or come under an unexpected name or flag."""

import json
import shutil

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.support.pods import GPU


def entries(name="node-1", **settings):
    return json.dumps({"nodeconfig": [{"name": name, **settings}]})


HIDE = entries(filterdevices={"index": [0]})
SAMPLE = entries("your-node-name", filterdevices={"index": []})
SPLIT = "nvidia: {deviceSplitCount: 3}"


class Mounts:
    """A node with the folders `device`, `node` and `extra` mounted as the chart mounts ConfigMaps."""

    def __init__(self, bench):
        self.bench, self.root = bench, bench.folder
        for name in ("device", "node", "extra", "other"):
            (self.root / name).mkdir()
        self.restart(config_file="device", node_config_file="node,extra")

    def restart(self, scheduler="hami", **flags):
        paths = {
            flag: names and ",".join(str(self.root / name) for name in names.split(","))
            for flag, names in flags.items()
        }
        self.bench.restart(scheduler=scheduler, **paths)
        return self.change({})

    def change(self, files):
        """Writes the files and removes those given as None. Returns the shares of the first two cards."""
        for name, content in files.items():
            (self.root / name).unlink() if content is None else (self.root / name).write_text(content)
        self.bench.configured.reconfigure({})
        return [device.shares for device in self.bench.scan().devices[:2]]

    @property
    def said(self):
        problems = self.bench.inventory.problems
        return "\n".join(f"{p.code}: {p.message}" for p in problems if p.code.startswith("Config"))


@pytest.fixture
def mounts(bench):
    return Mounts(bench("pcie"))


@pytest.mark.parametrize(
    ("name", "content", "shares"), [("node/config.json", HIDE, [0, 10]), ("device/device-config.yaml", SPLIT, [3, 3])]
)
def test_a_vanished_file_is_kept_until_it_is_written_empty(mounts, name, content, shares):
    mounts.change({name: content})
    assert mounts.change({name: None}) == shares
    assert mounts.restart() == shares
    assert f"ConfigWarning: {mounts.root / name} has gone" in mounts.said
    assert "write {}" in mounts.said
    assert mounts.change({name: "{}"}) == [10, 10]
    assert (mounts.change({name: None}), mounts.said) == ([10, 10], "")


def test_the_daemon_raises_an_event_for_a_vanished_file(scene):
    node = scene("pcie")
    path = node.write("config.json", HIDE)
    node.start(node.limiters, f"--node-config-file={path}")
    path.unlink()
    assert "write {}" in wait_for(lambda: node.events("ConfigWarning"))[0]
    assert len(node.kubelet.healthy(GPU)) == 70


@pytest.mark.parametrize("flag", ["node,extra", "extra", None])
def test_a_file_is_kept_when_its_folder_or_flag_has_gone_and_other_files_still_apply(mounts, flag):
    mounts.change({"node/config.json": HIDE})
    shutil.rmtree(mounts.root / "node")
    assert mounts.restart(node_config_file=flag) == [0, 10]
    assert mounts.change({"device/device-config.yaml": SPLIT}) == [0, 3]


def test_an_empty_config_drops_a_file_whose_flag_has_gone(mounts):
    mounts.change({"node/config.json": HIDE})
    mounts.restart(node_config_file="extra")
    assert mounts.change({"device/device-config.yaml": "{}"}) == [0, 10]
    assert (mounts.change({"extra/config.json": "{}"}), mounts.said) == ([10, 10], "")


def test_a_named_file_may_be_removed_once_it_is_empty(mounts):
    mounts.change({"other/a.json": "{}"})
    mounts.restart(node_config_file="other/a.json")
    mounts.change({"other/a.json": None})
    assert (mounts.restart(), mounts.said) == ([10, 10], "")


@pytest.mark.parametrize("other", [SAMPLE, "{}", entries(devicesplitcount=10), entries(filterdevices={"index": []})])
@pytest.mark.parametrize("name", ["node-1", "*"])
def test_an_unrelated_file_is_no_successor(mounts, name, other):
    mounts.change({"node/config.json": entries(name, filterdevices={"index": [0]})})
    assert mounts.change({"node/config.json": None, "extra/config.json": other}) == [0, 10]
    assert mounts.restart() == [0, 10]


def test_the_charts_default_config_map_does_not_replace_a_dropped_one(mounts):
    mounts.change({"node/config.json": HIDE, "other/config.json": SAMPLE})
    assert mounts.restart(node_config_file="other") == [0, 10]


def test_removing_one_key_keeps_it_while_its_neighbour_is_edited(mounts):
    mounts.change({"node/config.json": HIDE, "node/node-config.yaml": entries(filterdevices={"index": [5]})})
    mounts.change({"node/config.json": None})
    edited = entries(filterdevices={"index": [6]}, devicesplitcount=2)
    assert mounts.change({"node/node-config.yaml": edited}) == [0, 2]


def test_a_kept_file_still_comes_before_a_later_one(mounts):
    mounts.change({"device/device-config.yaml": SPLIT, "other/device-config.yaml": "nvidia: {deviceSplitCount: 20}"})
    mounts.restart(config_file="device,other")
    assert mounts.change({"device/device-config.yaml": None}) == [3, 3]


@pytest.mark.parametrize(
    ("steps", "shares"),
    [
        ([{"node/config.json": None, "node/cards.yaml": entries()}], [10, 10]),
        ([{"node/config.json": None}, {"node/cards.yaml": "{}"}], [10, 10]),
        ([{"node/config.json": None}, {"extra/config.json": entries(filterdevices={"index": [1]})}], [10, 0]),
        ([{"extra/config.json": HIDE}, {"node/config.json": None}, {"extra/config.json": entries()}], [10, 10]),
    ],
)
def test_a_renamed_or_moved_file_is_replaced(mounts, steps, shares):
    mounts.change({"node/config.json": HIDE})
    assert ([mounts.change(step) for step in steps][-1], mounts.said) == (shares, "")


def test_a_device_config_under_another_mount_path_is_replaced(mounts):
    mounts.change({"device/device-config.yaml": SPLIT, "other/device-config.yaml": "nvidia: {deviceSplitCount: 4}"})
    assert (mounts.restart(config_file="other"), mounts.said) == ([4, 4], "")


def test_a_schedulers_shares_do_not_outlive_the_scheduler_but_a_filter_does(mounts):
    mounts.change({"device/device-config.yaml": SPLIT, "node/config.json": HIDE})
    assert mounts.restart("none", config_file=None, node_config_file=None) == [0, 1]


@pytest.mark.parametrize("content", [SAMPLE, "nodes: [{name: node-1, vDeviceCount: 2}]"])
def test_a_file_about_other_nodes_or_vendors_goes_in_silence(mounts, content):
    mounts.change({"node/config.json": content})
    assert (mounts.change({"node/config.json": None}), mounts.said) == ([10, 10], "")


@pytest.mark.parametrize("content", ["", "# nodeconfig: []", "[", "colour: red"])
@pytest.mark.parametrize("name", ["node/config.json", "node/cards", "device/cards.yaml"])
def test_a_file_that_no_longer_shows_what_it_is_uncovers_nothing(mounts, name, content):
    mounts.change({name: HIDE})
    assert mounts.change({name: content}) == [0, 10]
    assert "last good" in mounts.said


@pytest.mark.parametrize("folder", ["node", "device"])
@pytest.mark.parametrize("key", ["config.yaml", "node-config.yml", "Config.json", "cards", "device-config.yaml"])
def test_a_file_is_known_by_its_content(mounts, folder, key):
    assert (mounts.change({f"{folder}/{key}": HIDE, "extra/settings": SPLIT}), mounts.said) == ([0, 3], "")


def saved(**data):
    return {"kind": "ConfigMap", "metadata": {"name": "hami"}, "data": data}


@pytest.mark.parametrize("flag", ["config_file", "node_config_file"])
@pytest.mark.parametrize(
    "document",
    [
        json.loads(HIDE) | {"nvidia": {"deviceSplitCount": 3}},
        saved(a=HIDE, b=SPLIT),
        {"kind": "List", "items": [saved(a=HIDE), saved(b=SPLIT)]},
    ],
)
def test_either_flag_takes_either_kind(mounts, flag, document):
    mounts.change({"other/file": json.dumps(document)})
    assert (mounts.restart(**{flag: "other/file"}), mounts.said) == ([0, 3], "")
    assert mounts.change({"other/file": ""}) == [0, 3]
    assert (mounts.change({"other/file": "{}"}), mounts.said) == ([10, 10], "")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("notes", "colour: red"),
        ("config.yaml", ""),
        ("README.md", "Use\nnodeconfig: [\n"),
        ("a.yaml", "version: 3"),
        ("a.json.bak", HIDE),
    ],
)
def test_any_other_file_is_said_to_be_unused(mounts, name, content):
    assert mounts.change({f"node/{name}": content}) == [10, 10]
    assert f"ConfigWarning: {mounts.root}/node/{name} is not used" in mounts.said


@pytest.mark.parametrize("content", [HIDE[:-1], HIDE.replace("nodeconfig", "nodconfig")])
def test_a_faulty_node_config_under_another_name_hands_out_nothing(bench, tmp_path, content):
    (tmp_path / "mount").mkdir()
    (tmp_path / "mount/cards.yaml").write_text(content)
    assert bench("t4", config_file=tmp_path / "mount").scan().devices[0].shares == 0


@pytest.mark.parametrize("name", ["node-1\0", "\x1b[1mnode-1\x1b[0m", "**node-1**", "no\u200bde-1", "node-2, node-1"])
def test_a_garbled_node_name_is_not_taken_for_another_nodes(mounts, name):
    assert mounts.change({"node/config.json": entries(name, devicesplitcount=2)}) == [10, 10]
    assert "write just node-1" in mounts.said
    mounts.change({"node/config.json": HIDE})
    assert mounts.change({"node/config.json": entries(name, filterdevices={"index": [0]})}) == [0, 10]
    assert "ConfigInvalid" in mounts.said


def test_the_kubelets_links_and_editors_files_are_passed_over(mounts):
    folder = mounts.root / "node"
    (folder / "..2026_01_01").mkdir()
    (folder / "..data").symlink_to("..2026_01_01")
    (folder / "a.yaml").symlink_to("..data/a.yaml")
    (folder / "removed.yaml").symlink_to("..data/removed.yaml")
    old = entries(devicesplitcount=50)
    backups = {f"node/{name}": old for name in ("a.yaml~", "a.yaml.bak", ".a.yaml.swp", "#a.yaml#", "a.yaml.orig")}
    assert (mounts.change({"node/..data/a.yaml": HIDE, "node/.gitkeep": "", **backups}), mounts.said) == ([0, 10], "")


def test_a_crowded_folder_is_read_by_the_usual_names_only(mounts):
    assert mounts.change({"node/config.json": HIDE} | {f"node/{n}": SPLIT for n in range(100)}) == [0, 10]
    assert "more than 100" in mounts.said


def test_one_of_several_device_configs_is_never_guessed(mounts):
    mounts.change({"device/a100": SPLIT, "device/t4": SPLIT.replace("3", "2")})
    assert mounts.change({}) == [10, 10]
    assert mounts.said.count("is not used") == 2
    assert (mounts.change({"device/t4": None}), mounts.said) == ([3, 3], "")
