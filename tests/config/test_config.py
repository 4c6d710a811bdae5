import json

import pytest

from hami_plugin.cli.machine import OPTIONS
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.simulation.stage import wait_for
from tests.support.pods import B3, GPU

CHIP = """
  - chipName: 910B3
    commonWord: Ascend910B3
    resourceName: huawei.com/Ascend910B3
    resourceMemoryName: huawei.com/Ascend910B3-memory
    memoryAllocatable: 65536
    superPod: false
    templates: [{name: vir05_1c_16g, memory: 8192}]
"""
OTHERS = "cambricon: {resourceCountName: 7}\niluvatars: [{chipName: MR-V100}]\n"
CLEAN = f"{OTHERS}vnpus:\n  hamiVnpuCore: false\n  configs:{CHIP}"


@pytest.fixture
def discover(cli, tmp_path):
    def run(content, flag="--config-file", profile="910b3"):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        found = cli(
            "discover", "-o", "json", f"--simulate={profile}", "--node-name=node-1", f"{flag}={tmp_path}/file"
        ).json
        return found["devices"][0]["shares"], " ".join(problem["message"] for problem in found["problems"])

    return run


@pytest.mark.parametrize("text", [CLEAN, f"{OTHERS}vnpus:{CHIP}"], ids=["2.9", "2.8"])
def test_both_layouts_read_the_same(discover, text):
    assert discover(text) == (8, "")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("65536", '"65536"').replace("8192", "8192.0").replace("false", '"False"'),
        CLEAN.replace("chipName", "CHIPNAME").replace("vnpus", "VNPUs"),
        f"---\n{CLEAN}\n---\n",
        "base: &base {memoryAllocatable: 65536}\n" + CLEAN.replace("memoryAllocatable: 65536", "<<: *base"),
        "kind: ConfigMap\ndata:\n  device-config.yaml: |\n    " + CLEAN.replace("\n", "\n    "),
    ],
    ids=["bom", "utf-16", "crlf", "quoted", "case", "markers", "merge", "configmap"],
)
def test_files_as_people_save_them(discover, content):
    assert discover(content) == (8, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_with_an_escaped_emoji_and_a_boolean(discover, encoding):
    entry = {"name": "node-1", "devicesplitcount": 3, "enablenumatopology": True}
    content = json.dumps({"nodeconfig": [{"name": "\N{ROCKET}"}, entry]}).encode(encoding)
    assert discover(content, "--node-config-file", "t4") == (3, "")


def test_json_indented_with_tabs(discover):
    assert discover(
        '{\n\t"nodeconfig": [{"name": "node-1",\n\t"devicesplitcount": "3"}]}', "--node-config-file", "t4"
    ) == (3, "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "  filterDevices: {index: [0]}", "may be meant to hide a device"),
        (CLEAN.replace("65536", "64Gi"), "vnpus.configs[0].memoryAllocatable is '64Gi', but must be a whole number"),
        (CLEAN.replace("8192", "0"), "templates[0].memory is '0'"),
        (CLEAN.replace("8192", "16"), "memory is in MiB"),
        (CLEAN.replace("commonWord: Ascend910B3", "commonWord: a/b"), "commonWord is 'a/b'"),
        (CLEAN + "vnpus: []", "repeats the key 'vnpus'"),
        ('{"vnpus": [], "vnpus": []}', "repeats the key 'vnpus'"),
        ('{"a": ' + "[" * 32 + "]" * 32 + "}", "nested more than 32 levels"),
        ("a: " + "[\n" * 400_000, "nested more than 32 levels"),
        ('{"a": [' + "0," * 200_000 + "0]}", "more than 200000 values"),
        ("vnpus: [", "not valid YAML or JSON"),
        ("vnpus:\n\tconfigs: []", "replace the tabs there"),
        (b"\xff\x00", "not UTF-8"),
        ("a: " + "[" * 33 + "]" * 33, "nested more than 32 levels"),
        ("#" * (1 << 20) + "\n", "larger than 1 MiB"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)),
            "once aliases are expanded",
        ),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_broken_config_is_named_and_offers_nothing(discover, content, message):
    shares, problems = discover(content)
    assert shares == 0
    assert message in problems


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            "name: node-1, filterDevice: {index: [0]}",
            "nodes[0].filterDevice is not a known key; did you mean filterDevices?",
        ),
        ("name: node-1, filterDevices: {indexes: [0]}", "did you mean index?"),
        ("name: node-1, filterDevices: {index: [first]}", "nodes[0].filterDevices.index is a list, but must be"),
        ("name: node-1, vDeviceCount: [2]", "nodes[0].vDeviceCount is a list"),
        ("name: node-1, reserved: {uuid: [a]}", "may be meant to hide a device"),
        ("name: node-1, excludedCards: [0]", "may be meant to hide a device"),
        ("nodelabelselector: {matchFields: []}, filterDevices: {index: [0]}", "matchFields is not a known key"),
        ("nmae: node-1, filterDevices: {index: [0]}", "give it a name or matchLabels"),
    ],
)
def test_a_slip_in_the_nodes_entry_hands_out_nothing(discover, entry, message):
    shares, problems = discover(f"nodes: [{{{entry}}}]", "--node-config-file")
    assert shares == 0
    assert message in problems


def test_a_misspelt_list_beside_a_known_one_hands_out_nothing_if_it_hides_devices(discover):
    shares, problems = discover(
        "nodeconfig: []\nnode: [{name: node-1, filterDevices: {index: [0]}}]", "--node-config-file"
    )
    assert (shares, "did you mean nodes?" in problems) == (0, True)


def test_another_nodes_slip_does_no_harm_and_a_near_name_is_pointed_out(discover):
    shares, problems = discover("nodes: [{name: Node-1.example.com, vDeviceCont: x}]", "--node-config-file")
    assert shares == 4
    assert "was 'Node-1.example.com' meant for it?" in problems


def test_one_command_shows_each_value_and_its_origin(cli, tmp_path, monkeypatch):
    (tmp_path / "device-config.yaml").write_text("nvidia: {deviceMemoryScaling: 2}")
    (tmp_path / "config.json").write_text('{"nodeconfig": [{"name": "other"}, {"name": "n", "devicesplitcount": 4}]}')
    monkeypatch.setenv("MIG_STRATEGY", "mixed")
    shown = cli(
        "config",
        "-o",
        "json",
        "--simulate=t4",
        "--node-name=n",
        f"--config-file={tmp_path}",
        f"--node-config-file={tmp_path}",
    )
    found = {
        each["key"]: (each["value"], each["origin"]) for each in shown.json["settings"] if each["scope"] != "ascend"
    }
    assert found["deviceSplitCount"] == (4, f"{tmp_path}/config.json: nodeconfig[1].deviceSplitCount")
    assert found["deviceMemoryScaling"] == (2, f"{tmp_path}/device-config.yaml: nvidia.deviceMemoryScaling")
    assert (found["deviceCoreScaling"], found["mig-strategy"]) == ((1, "built-in"), ("mixed", "$MIG_STRATEGY"))
    missing = cli("config", "--simulate=t4", f"--config-file={tmp_path}/nowhere.yaml")
    assert (missing.status, "cannot read" in missing.err) == (1, True)


def test_entries_match_by_label_and_apply_without_a_restart(scene):
    node = scene("910b3")
    path = node.write("nodes.yaml", "nodes: [{matchLabels: {pool: small}, vDeviceCount: 2}]")
    daemon = node.start(f"--node-config-file={path}")
    assert len(node.kubelet.healthy(B3)) == 32
    node.api.patch("nodes", "node-1", {"metadata": {"labels": {"pool": "small"}}})
    node.wait_healthy(B3, 16)
    assert node.registered("hami.io/node-register-Ascend910B3")[0]["count"] == 2
    daemon.stop()
    node.api.intercept = lambda method, path, token: 503
    node.kubelet.end_streams()
    node.start(f"--node-config-file={path}", ready=False)
    assert len(wait_for(lambda: node.kubelet.healthy(B3))) == 16


def test_a_bad_edit_keeps_the_last_good_config_also_across_a_restart(scene):
    node = scene("910b3+t4")
    arguments = node.limiters, f"--config-file={node.write('config.yaml', CLEAN)}"
    daemon = node.start(*arguments)
    node.write("config.yaml", CLEAN.replace("8192", "lots") + "nvidia: {deviceSplitCount: 3}")
    node.wait_healthy(GPU, 3)
    assert "the last good config stays in force" in wait_for(lambda: node.events("ConfigInvalid"))[0]
    daemon.stop()
    node.start(*arguments)
    assert len(node.kubelet.healthy(B3)) == 64


def test_a_file_that_has_become_empty_does_not_uncover_hidden_cards(bench):
    npu = bench("910b3", node="nodes: [{name: node-1, filterDevices: {index: [0]}}]")
    npu.scan()
    for content, shares in (("", 0), ("{}", 4)):
        (npu.folder / "node.yaml").write_text(content)
        assert npu.restart().scan().devices[0].shares == shares


def test_a_config_broken_at_the_first_start_offers_nothing_for_that_vendor_until_mended(scene):
    node = scene("910b3+t4")
    daemon = node.start(node.limiters, f"--config-file={node.write('config.yaml', 'vnpus: 7')}", ready=False)
    wait_for(lambda: "hami.io/node-nvidia-register" in node.annotations)
    assert (B3 in node.kubelet.registrations, "no earlier good copy" in daemon.get("/readyz")[1]) == (False, True)
    node.write("config.yaml", CLEAN)
    node.wait_healthy(B3, 64)


def test_a_flag_beats_our_variable_which_beats_upstreams():
    environ = {"NODE_NAME": "upstream", "HAMI_PLUGIN_NODE_NAME": "ours"}
    assert Flags(OPTIONS, {"node-name": ["flag"]}, environ)[options.NODE_NAME] == "flag"
    assert Flags(OPTIONS, {}, environ)[options.NODE_NAME] == "ours"
    assert Flags(OPTIONS, {}, environ | {"HAMI_PLUGIN_NODE_NAME": ""})[options.NODE_NAME] == "upstream"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--poll-interval=nan", "--poll-interval is 'nan', but must be a number"),
        ("--vendors=intel", "choose from ascend, neuron, nvidia, amd"),
        ("--simulate=h900", "no simulated profile 'h900'"),
        ("--hook-path=relative", "an absolute path"),
        ("--host-root=/no/such/root", "is not a folder"),
    ],
)
def test_a_bad_flag_is_one_clear_line(cli, argument, message):
    result = cli("discover", "--simulate=t4", argument)
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err
