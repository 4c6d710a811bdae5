"""--require-config holds back a new node under any scheduler while a mounted ConfigMap is missing."""

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.support.claims import GPUS


@pytest.fixture
def mounts(tmp_path):
    folders = {"config_file": tmp_path / "devices", "node_config_file": tmp_path / "nodes"}
    for folder in folders.values():
        folder.mkdir()
    return folders


@pytest.mark.parametrize("scheduler", ["volcano", "none", "dra"])
def test_a_new_node_offers_nothing_until_each_required_kind_is_there(bench, mounts, scheduler):
    node = bench("t4", scheduler=scheduler, require_config="device,node", **mounts)
    for kind, file in (
        ("device", mounts["config_file"] / "device-config.yaml"),
        ("node", mounts["node_config_file"] / "config.json"),
    ):
        for _ in range(2):  # a restart must not make the node count as one that has served
            assert not node.restart().scan().resources
            assert f"there is no {kind} config" in node.problems["ConfigNotFound"]
        file.write_text("{}")
    assert node.restart().scan().resources


def test_only_the_named_kinds_are_required_and_the_operator_can_overrule_it(bench, mounts):
    node = bench("t4", scheduler="dra", require_config="node", **mounts)
    assert not node.scan().resources
    assert "no node config" in node.problems["ConfigNotFound"]
    assert node.restart(allow_widening=True).scan().resources


def test_a_node_that_has_served_is_not_held_back(bench, mounts):
    node = bench("t4", scheduler="dra", require_config="device", **mounts)
    (file := mounts["config_file"] / "device-config.yaml").write_text("{}")
    node.configured.reconfigure({})
    assert node.scan().resources
    file.unlink()
    node.configured.reconfigure({})
    assert node.scan().resources
    assert node.restart(require_config="device,node").scan().resources


def test_under_dra_the_hidden_card_is_never_published(dra, mounts):
    node = dra("pcie", GPUS)
    daemon = node.start("--require-config=node", f"--node-config-file={mounts['node_config_file']}", ready=False)
    wait_for(lambda: "there is no node config" in daemon.get("/readyz")[1])
    assert not node.published()
    hiding = node.write("config.json", '{"nodeconfig": [{"name": "node-1", "filterdevices": {"index": [0]}}]}')
    hiding.replace(mounts["node_config_file"] / "config.json")
    published = wait_for(lambda: node.register() or node.published())
    assert len([name for name in published if "padding" not in name]) == 7


def test_nvidias_config_map_counts_even_if_the_node_chooses_none_of_its_keys(bench, mounts):
    for key in ("a", "b"):
        (mounts["config_file"] / key).write_text("version: v1")
    assert (
        bench("t4", scheduler="none", require_config="device", fallback_strategies="empty", **mounts).scan().resources
    )
