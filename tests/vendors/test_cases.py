"""Inputs rebuilt from public reports and vendors' manuals. The right results are model-labelled."""

import json
from pathlib import Path

import pytest
import yaml

from hami_plugin.errors import NotFound
from hami_plugin.host.processes import Answer

CASES = Path(__file__).with_name("cases")
NEURON_SYSFS = "sys/devices/virtual/neuron_device"


def case(name):
    return (CASES / name).read_text()


def keep(found, count, **fields):
    with found.machine.edit() as state:
        del state[found.vendor.name]["devices"][count:]
        for device in state[found.vendor.name]["devices"]:
            device |= fields
    return found


def shares(found):
    return [device.shares for device in found.scan().devices]


def answer_with(found, answer):
    """`answer` takes the command line, and returns what is printed, or None to leave it to the simulator."""
    simulated = found.machine.call

    def call(tool, arguments, stdin=""):
        text = answer(" ".join(arguments))
        return simulated(tool, arguments, stdin) if text is None else Answer(0, text)

    found.machine.call = call
    return found


@pytest.mark.parametrize(
    ("profile", "config", "node", "scheduler", "wanted"),
    [
        ("910b3", "ascend-vnpu-mode-template.yaml", None, "hami", [4, 4]),
        ("910b3", "ascend-split-count.yaml", None, "hami", [6, 6]),
        ("pcie", None, "nodeconfig-selector.json", "hami", [3, 3]),
        ("pcie", None, "nodeconfig-star.json", "hami", [3, 0]),
        ("pcie", "nvidia-plugin-v1.yaml", None, "none", [3, 3]),
    ],
)
def test_upstreams_newer_config(bench, profile, config, node, scheduler, wanted):
    found = keep(bench(profile, config and case(config), node and case(node), scheduler=scheduler), 2)
    assert shares(found) == wanted
    assert set(found.problems) <= {"DeviceFiltered"}


def test_the_selectors_entry_applies_by_label(bench):
    gpu = bench("t4", node=case("nodeconfig-selector.json").replace("node-1", "node-2"))
    gpu.configured.reconfigure({"example.org/team": "vision"})
    assert shares(gpu) == [6]


def test_a_soft_node_has_ten_shares(bench):
    assert shares(keep(bench("910b3", node=case("ascend-soft-node.yaml")), 1, name="910B4-1")) == [10]


def test_an_unknown_chip_is_offered_whole_without_a_scheduler(bench):
    npu = answer_with(keep(bench("910b3", scheduler="none"), 1), {"info": case("npu-smi-910b1-info.txt")}.get)
    (resource,) = npu.scan().resources
    assert (resource.name, resource.counts(), resource.devices[0].offered_memory_mib) == (
        "huawei.com/Ascend910B1",
        (1,),
        65536,
    )


def test_a_larger_chip_is_named_and_its_entry_mends_the_config(bench):
    listing = {"info": case("npu-smi-310p3-48g-info.txt")}.get
    npu = answer_with(keep(bench("310p3-duo"), 2, card=4), listing)
    npu.scan()
    assert all(part in npu.problems["ChipMemoryDiffers"] for part in ("43693", "21527", "hami-plugin config"))
    (npu.folder / "pasted.yaml").write_text(npu.vendor.config_to_add())
    devices = npu.restart(config_file=npu.folder / "pasted.yaml").scan().devices
    assert ([device.offered_memory_mib for device in devices], npu.problems) == ([43693] * 2, {})
    assert npu.vendor.config_to_add() is None


def test_config_prints_the_entry_with_the_chips_own_templates(cli):
    printed = cli("config", "--simulate=310p3-duo").out
    (entry,) = yaml.safe_load(printed[printed.index("# ascend") :])["vnpus"]["configs"]
    assert (entry["commonWord"], entry["memoryAllocatable"]) == ("Ascend310P", 44280)
    assert [(each["name"], each["memory"]) for each in entry["templates"]] == [
        ("vir01", 6144),
        ("vir02", 12288),
        ("vir04", 24576),
    ]


def test_dynamic_mig_on_a_model_that_the_table_lacks(bench):
    gpu = keep(bench("h200", node=case("nodeconfig-mig.json")), 1)
    gpu.tidy()
    (card,) = gpu.inventory.devices
    assert [each.name for each in card.profiles] == ["1g.18gb", "1g.35gb", "2g.35gb", "3g.71gb", "4g.71gb", "7g.141gb"]
    (gpu.folder / "config.yaml").write_text("nvidia: {migProfileAllowlist: [{models: [A30], profiles: [1g.6gb]}]}")
    assert shares(gpu.restart(config_file=gpu.folder / "config.yaml")) == [0]


def test_dynamic_mig_leaves_a_card_without_mig_alone(bench):
    gpu = bench("t4", node=case("nodeconfig-mig.json"))
    gpu.tidy()
    assert not [call for call in gpu.host.calls if "-mig" in call]
    assert "it has no MIG profile" in gpu.problems["MigUnavailable"]


def test_the_950_has_physical_ids_and_no_logic_ids(bench):
    npu = bench("950pr", case("ascend-950pr-config.yaml"))
    with npu.machine.edit() as state:
        for card, chip in enumerate(state["ascend"]["devices"], 2):
            chip |= {"card": card, "physical": card}
        state["refused"] = ["phyid-remap"]
    answer_with(npu, {"info": case("npu-smi-950pr-info.txt"), "info -m": case("npu-smi-950pr-map.txt")}.get)
    assert [(device.minor, device.shares) for device in npu.scan().devices] == [(2, 1), (3, 1)]
    assert npu.problems == {}


def test_a_jetson(bench):
    (given,) = json.loads(case("jetson-orin.json"))["gpus"]
    values = {"index": "0", "uuid": given["uuid"], "name": given["name"]}

    def row(command):
        fields = command.split()[0].partition("--query-gpu=")[2]
        return ", ".join(values.get(field, "[N/A]") for field in fields.split(",")) if fields else None

    (resource,) = answer_with(bench("t4", scheduler="none"), row).scan().resources
    assert [(device.id, device.shares, device.healthy) for device in resource.devices] == [(given["uuid"], 1, True)]


@pytest.mark.parametrize("name", ["kmsg-xid94-contained.txt", "kmsg-xid154-recovered.txt"])
@pytest.mark.parametrize("profile", ["pcie", "t4"], ids=["with a recovery action", "without"])
def test_xids_that_need_nothing(bench, name, profile):
    gpu = keep(bench(profile), 1, bus="00000000:1A:00.0", fault="contained" if "94" in name else None)
    (gpu.machine.root / "dev/kmsg").write_text(case(name))
    assert [device.fault for device in gpu.scan().devices] == [None]


def write_sysfs(neuron, name):
    for path, text in json.loads(case(name)).items():
        file = neuron.machine.root / NEURON_SYSFS / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


def test_repairable_ecc_errors(bench):
    neuron = keep(bench("inf2.24xlarge"), 2)
    write_sysfs(neuron, "neuron-sysfs-repairable-ecc.json")
    sound, faulty = neuron.scan().devices
    assert (sound.fault, "reload the driver" in faulty.fault.evidence) == (None, True)


def test_links_at_their_new_place(bench):
    def missing(command):
        raise NotFound("neuron-ls is not installed")

    neuron = answer_with(keep(bench("inf2.24xlarge"), 2, peers=[]), missing)
    write_sysfs(neuron, "neuron-sysfs-2.31-links.json")
    assert [len(device.links) for device in neuron.scan().devices] == [1, 1]


def test_soft_slices_are_percentages(cli):
    result = cli("inspect", "-o", "json", "-f", CASES / "inspect-soft-slices.yaml")
    (node,) = result.json["nodes"]
    assert (result.status, node["findings"], node["devices"][0]["cores_used"]) == (0, [], 45)


def test_the_output_of_describe_is_refused_with_the_command_to_run(cli):
    result = cli("inspect", "-f", CASES / "inspect-describe-node.txt")
    assert result.status == 2
    assert "`kubectl describe`; make it with `kubectl get nodes,pods -A -o json`" in result.err
