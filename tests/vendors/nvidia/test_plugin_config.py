"""The config of NVIDIA's own plugin, as its users deploy it."""

import asyncio
import json
from pathlib import Path

import pytest

from hami_plugin.model.list_size import MESSAGE_LIMIT, encoded_size
from hami_plugin.vendors.nvidia.plugin_config_map import LABEL
from tests.support.clocked import clocked
from tests.support.in_process import InProcessNode
from tests.support.pods import GPU, pod

CASES = Path(__file__).parents[1] / "cases"
SHARED = f"{GPU}.shared"
WHOLE = "version: v1\nflags: {migStrategy: none}"


def sliced(replicas, kind="timeSlicing", entry=None, **more):
    resources = [{"name": GPU, "replicas": replicas, **(entry or {})}]
    return json.dumps({"version": "v1", "sharing": {kind: {"resources": resources, **more}}})


def offered(node):
    return {resource.name: sum(resource.counts()) for resource in node.scan().resources}


class ConfigMap:
    """A node of one card with a ConfigMap that is mounted and updated as the kubelet does it."""

    def __init__(self, bench, folder, keys, label=None, **flags):
        self.folder, self.versions, self.label = folder / "configs", 0, label
        self.folder.mkdir()
        self.write(keys)
        self.node = bench("t4", config_file=self.folder, scheduler="none", **flags)

    def write(self, keys):
        self.versions += 1
        version = self.folder / f"..2026_01_0{self.versions}"
        version.mkdir()
        for link in [path for path in self.folder.iterdir() if path.is_symlink()]:
            link.unlink()
        (self.folder / "..data").symlink_to(version.name)
        for name, content in keys.items():
            (version / name).write_text(content)
            (self.folder / name).symlink_to(f"..data/{name}")

    def offered(self):
        self.node.configured.reconfigure({"kubernetes.io/os": "linux"} | ({LABEL: self.label} if self.label else {}))
        return offered(self.node)


@pytest.fixture
def mount(bench, tmp_path):
    return lambda *arguments, **flags: ConfigMap(bench, tmp_path, *arguments, **flags)


TWO = {"a100-40gb": sliced(4), "tesla-t4": sliced(2)}
WITH_DEFAULT = TWO | {"default": sliced(3)}


@pytest.mark.parametrize(
    ("keys", "label", "flags", "replicas"),
    [
        (WITH_DEFAULT, "tesla-t4", {"default_config": "a100-40gb"}, 2),
        (WITH_DEFAULT, None, {"default_config": "a100-40gb"}, 4),
        (WITH_DEFAULT, None, {}, 3),
        ({"any": sliced(5)}, None, {}, 5),
        ({"any": sliced(5), "README.md": "Label: the nodes", "config.json": '{"nodeconfig": []}'}, None, {}, 5),
        ({"any": sliced(5)}, None, {"fallback_strategies": "empty"}, 1),
        (WITH_DEFAULT, None, {"fallback_strategies": "empty,named"}, 1),
        (TWO, None, {"fallback_strategies": "named,single,empty"}, 1),
        (TWO | {"whole": ""}, "whole", {}, 1),
        (TWO | {"default": "{}"}, None, {}, 1),
        (TWO | {"broken": "version: v1\nsharing: [", "mps": sliced(8, "mps")}, "tesla-t4", {}, 2),
        ({name: text.replace('"version": "v1", ', "") for name, text in TWO.items()}, "a100-40gb", {}, 4),
    ],
)
def test_the_key_is_chosen_as_by_nvidias_chart(mount, keys, label, flags, replicas):
    configs = mount(keys, label, **flags)
    assert configs.offered() == {GPU: replicas}
    assert [message for message in configs.node.problems.values() if "README.md" not in message] == []


@pytest.mark.parametrize(
    ("keys", "label", "flags", "said"),
    [
        (TWO, None, {}, "has a100-40gb, tesla-t4, and nothing says which"),
        ({"any": sliced(5), "whole": ""}, None, {}, "has any, whole, and nothing says which"),
        ({"any": sliced(5)}, None, {"fallback_strategies": "named"}, "nothing says which"),
        (WITH_DEFAULT, "t4", {}, f"the node label {LABEL} names the config 't4'"),
        ({"any": sliced(5)}, "t4", {}, "names the config 't4'"),
        (WITH_DEFAULT, None, {"default_config": "t4"}, "--default-config names the config 't4'"),
        (TWO | {"broken": "sharing: ["}, "broken", {}, "broken is not valid YAML"),
        ({"any": sliced(5).replace("v1", "v2")}, None, {}, "version is 'v2'"),
    ],
)
def test_no_other_key_stands_in_for_one_that_is_missing_or_broken(mount, keys, label, flags, said):
    configs = mount(keys, label, **flags)
    assert configs.offered() == {}
    assert said in configs.node.problems["ConfigInvalid"]


def test_the_default_that_was_read_before_the_labels_is_no_last_good_config(mount):
    configs = mount(WITH_DEFAULT, "t4")
    assert configs.node.configured.view.goes_by_labels
    configs.node.scan()
    assert configs.offered() == {}


@pytest.mark.parametrize(("labels", "events"), [({LABEL: "tesla-t4"}, 0), ({"pool": "a"}, 1)])
@clocked
async def test_a_missing_label_is_reported_only_once_the_node_has_been_read(mount, labels, events):
    node = InProcessNode(mount(TWO).node)
    node.cluster.store.objects["nodes"]["node-1"]["metadata"]["labels"] = labels
    await node.start(connected=False)
    await node.cluster.connect()
    await asyncio.sleep(10)
    assert len(node.events("ConfigInvalid")) == events


def test_a_new_label_or_a_renamed_key_replaces_the_config_whole(mount):
    configs = mount({"shared": sliced(4, renameByDefault=True), "whole": WHOLE}, "shared")
    assert configs.offered() == {SHARED: 4}
    configs.label = "whole"
    assert (configs.offered(), configs.node.problems) == ({GPU: 1}, {})
    configs.label = None
    configs.write({"any": sliced(2)})
    assert (configs.offered(), configs.node.problems) == ({GPU: 2}, {})


@pytest.mark.parametrize(
    ("keys", "label", "said"),
    [({}, "tesla-t4", "has gone"), ({"a100-40gb": sliced(4)}, "tesla-t4", "last good"), (TWO, "t4", "last good")],
)
def test_the_chosen_key_stays_in_force_when_it_goes_or_the_label_is_misspelt(mount, keys, label, said):
    configs = mount(TWO, "tesla-t4")
    configs.offered()
    configs.write(keys)
    configs.label = label
    assert configs.offered() == {GPU: 2}
    configs.node.restart()
    assert configs.offered() == {GPU: 2}
    (problem,) = configs.node.inventory.problems
    assert said in problem.message


def test_a_file_that_is_named_comes_before_the_label(mount):
    configs = mount(TWO, "tesla-t4")
    configs.node.restart(config_file=f"{configs.folder},{configs.folder}/a100-40gb")
    assert configs.offered() == {GPU: 4}


def test_a_label_without_the_config_map_is_reported(mount):
    configs = mount({}, "tesla-t4")
    assert configs.offered() == {GPU: 1}
    assert "mount that ConfigMap" in configs.node.problems["ConfigWarning"]


def test_a_saved_config_map_can_be_checked_for_each_label(cli, tmp_path):
    keys = TWO | {"mps": sliced(8, "mps"), "unversioned": "flags: {migStrategy: mixed}"}
    (tmp_path / "saved").write_text(json.dumps({"kind": "ConfigMap", "data": keys}))
    arguments = "--simulate=l4", "--scheduler=none", f"--config-file={tmp_path}/saved", "-o=json"
    assert cli("discover", *arguments, f"--node-labels={LABEL}=tesla-t4").json["resources"] == {GPU: 8}
    shown = cli("config", *arguments, f"--node-labels={LABEL}=tesla-t4").json
    origins = {setting["value"]: setting["origin"] for setting in shown["settings"] if setting["key"] == "config key"}
    assert (origins, shown["warnings"]) == ({f"{tmp_path}/saved/tesla-t4": f"the node label {LABEL}"}, [])
    assert cli("config", *arguments, f"--node-labels={LABEL}=mps").status == 1


@pytest.mark.parametrize("text", [sliced(4), sliced(8, "mps")])
def test_the_file_does_not_stop_commands_that_read_the_cluster(cli, tmp_path, text):
    (tmp_path / "config").write_text(text)
    (tmp_path / "nodes").write_text(
        json.dumps({"kind": "List", "items": [{"kind": "Node", "metadata": {"name": "n"}}]})
    )
    assert cli("inspect", f"--config-file={tmp_path}/config", "-f", tmp_path / "nodes").status != 2


@pytest.mark.parametrize(("name", "wanted"), [("slicing-one-key", {SHARED: 3}), ("slicing-per-mib.yaml", {GPU: 16384})])
def test_files_from_public_reports(bench, name, wanted):
    node = bench("t4", config_file=CASES / name, scheduler="none")
    assert (offered(node), node.problems) == (wanted, {})


def test_numa_hints_give_way_to_replicas(bench):
    node = bench("l4", sliced(16384), scheduler="none")
    (resource,) = node.scan().resources
    assert (resource.counts(), resource.numa_hints) == ((16384,) * 4, False)
    assert encoded_size(resource) <= MESSAGE_LIMIT
    most = int(node.problems["ConfigWarning"].split()[-1])
    assert [
        bench("l4", sliced(count), scheduler="none").scan().resources[0].numa_hints for count in (most, most + 1)
    ] == [True, False]


@pytest.mark.parametrize("replicas", [16384, 2**31 - 1])
def test_a_list_that_the_kubelet_would_drop_is_refused_with_the_most_that_fit(bench, replicas):
    node = bench("h100", sliced(replicas), scheduler="none")
    assert offered(node) == {}
    assert not any(device.shares for device in node.inventory.devices)
    most = int(node.problems["ConfigInvalid"].split()[-1])
    assert offered(bench("h100", sliced(most), scheduler="none")) == {GPU: 8 * most}
    assert offered(bench("h100", sliced(most + 1), scheduler="none")) == {}


@pytest.mark.parametrize("entry", [{"devices": [0]}, {"devices": 1}, {"rename": "nvidia.com/l4"}])
def test_what_nvidias_plugin_ignores_changes_nothing_and_points_to_the_rules(bench, entry):
    node = bench("l4", sliced(2, entry=entry), scheduler="none")
    assert offered(node) == {GPU: 8}
    assert "nodeconfig[].devices" in node.problems["ConfigWarning"]


def test_of_two_entries_for_one_resource_the_higher_count_holds_for_every_card(bench):
    text = "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2}, {name: nvidia.com/gpu, replicas: 5}]}}"
    node = bench("l4", text, scheduler="none")
    assert offered(node) == {GPU: 20}
    assert "resources[0].replicas has no effect" in node.problems["ConfigWarning"]


@pytest.mark.parametrize(
    ("text", "scheduler", "said"),
    [
        (sliced(4, "mps"), "none", "runs no MPS control daemon"),
        (sliced(4, "mps"), "hami", "runs no MPS control daemon"),
        (sliced(4), "hami", "works only with --scheduler none"),
        (sliced(4), "dra", "works only with --scheduler none"),
        (sliced(4).replace("resources", "resource"), "none", "timeSlicing.resources is missing"),
        (sliced(4, entry={"name": "nvidia.com/ gpu"}), "none", "a resource name"),
        ("flags: {deviceDiscoveryStrategy: tegra}", "none", "only through nvidia-smi"),
    ],
)
def test_what_the_daemon_would_not_carry_out_is_refused(bench, text, scheduler, said):
    node = bench("t4", text, scheduler=scheduler)
    assert offered(node) == {}
    assert said in node.problems["ConfigInvalid"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (sliced(4).replace("sharing", "shareing"), "did you mean sharing?"),
        (sliced(4, entry={"name": "gpus"}), "no device is time-sliced"),
        ("version: v1\nflags: {renameByDefault: true}", "flags.renameByDefault is not a known key"),
        ("version: v1\nresources: {gpus: [{pattern: '*T4*', name: t4}]}", "nodeconfig[].devices"),
    ],
)
def test_a_setting_without_effect_is_reported(bench, text, said):
    node = bench("t4", text, scheduler="none")
    assert offered(node) == {GPU: 1}
    assert said in node.problems["ConfigWarning"]


def test_flags_that_a_rendered_file_spells_out_are_read_in_silence(bench):
    text = "flags: {mpsRoot: /run/nvidia/mps, nvidiaDevRoot: '', deviceDiscoveryStrategy: nvml, failOnInitError: true}"
    node = bench("t4", text, scheduler="none")
    assert (offered(node), node.problems) == ({GPU: 1}, {})


@pytest.mark.parametrize(
    ("policy", "flags", "cards"),
    [(None, [], 3), ("packed", [], 1), ("distributed", ["--share-policy=pack"], 1)],
)
def test_time_sliced_pods_are_spread_as_by_nvidias_plugin(scene, policy, flags, cards):
    node = scene("l4")
    config = json.loads(sliced(4)) | {"flags": {"plugin": {"sharedDevicesAllocationPolicy": policy}}}
    node.start("--scheduler=none", f"--config-file={node.write('config', config)}", *flags)
    served = [node.run(pod(f"pod-{number}", {GPU: 1}))[0] for number in range(3)]
    assert len({one.ids[0].partition("::")[0] for one in served}) == cards
