"""What `discover` and `inspect` say of a node whose cards have different policies."""

import json

from hami_plugin.model import description
from hami_plugin.simulation.stage import wait_for
from tests.node.test_policy_rules import EXAMPLE, REGISTER, V100, ruled
from tests.support.pods import B3, GPU, cards, gpu_pod, pod


def test_discover_shows_each_cards_policy(cli, tmp_path):
    (tmp_path / "node.json").write_text(json.dumps(ruled(*EXAMPLE)))
    command = "discover", "--simulate=l4", "--node-name=node-1", f"--node-config-file={tmp_path}/node.json"
    found = cli(*command, "-o", "json").json
    assert found["resources"] == {GPU: 15, V100: 1}
    assert found["devices"][3]["policy"] == {"mode": "whole", "resource_name": V100}
    rows = [" ".join(line.split()) for line in cli(*command).out.splitlines()]
    assert {"nvidia 0 whole", "nvidia 1-2 shared", f"nvidia 3 whole as {V100}"} <= set(rows)


def inspect(cli, node, allocatable, *arguments):
    amounts = {name: str(amount) for name, amount in allocatable.items()}
    saved = node.api.node | {"kind": "Node", "status": {"capacity": amounts, "allocatable": amounts}}
    items = [saved, *node.api.objects["pods"].values()]
    return cli("inspect", "-f", node.write("saved.json", {"kind": "List", "items": items}), *arguments)


def test_inspect_shows_each_cards_policy_and_what_a_change_waits_for(cli, scene):
    node = scene("l4")
    shared = cards(node.machine)[2]
    node.start(node.limiters, f"--node-config-file={node.write('node.json', ruled(*EXAMPLE))}")
    node.run(gpu_pod("notebook", (shared, 1000, 0)))
    node.run(pod("training", {V100: 1}))
    node.write("node.json", ruled(*EXAMPLE, {"index": [2], "mode": "whole"}))
    wait_for(lambda: description.decode(node.annotations)[shared].waits_for == ("default/notebook",))
    (found,) = inspect(cli, node, {GPU: 15, V100: 1}, "-o", "json").json["nodes"]
    assert [device["policy"]["mode"] for device in found["devices"]] == ["whole", "shared", "shared", "whole"]
    assert [holder["pod"] for holder in found["devices"][3]["pods"]] == ["default/training"]
    (finding,) = found["findings"]
    assert (finding["severity"], finding["code"]) == ("warning", "PolicyChangePending")
    assert finding["message"].endswith("to become whole once it is empty; it waits for default/notebook")
    drawn = inspect(cli, node, {GPU: 15, V100: 1}).out
    assert f"NVIDIA L4, whole as {V100}\n" in drawn and " changing " in drawn


def test_inspect_finds_no_fault_once_the_last_card_has_been_renamed(cli, scene):
    node = scene("t4")
    node.start(node.limiters, f"--node-config-file={node.write('node.json', ruled())}")
    node.write("node.json", ruled({"model": ["T4"], "mode": "whole", "resourceName": V100}))
    node.wait_healthy(V100, 1)
    wait_for(lambda: "health" not in node.registered(REGISTER)[0], "the register to be withdrawn")
    (found,) = inspect(cli, node, {GPU: 0, V100: 1}, "-o", "json").json["nodes"]
    assert (len(found["devices"]), found["findings"]) == (1, [])


def test_a_chip_that_is_meant_to_be_whole_is_not_said_to_have_too_few_shares(cli, scene):
    node = scene("910b3")
    node.start(f"--node-config-file={node.write('node.json', ruled(EXAMPLE[0], key='nodes'))}")
    assert inspect(cli, node, {B3: 29}, "-o", "json").json["nodes"][0]["findings"] == []
