"""`config` and `discover` as a check before a config is rolled out."""

import json

import pytest

from hami_plugin.host.state import StateDirectory
from hami_plugin.simulation.machine import Machine, SimulatedHost
from tests.support.pods import GPU

BY_POOL = {"nodeconfig": [{"matchLabels": {"pool": "notebooks"}, "devicesplitcount": 3}]}


@pytest.fixture
def check(cli, tmp_path):
    def run(command, config, *arguments, profile="l4"):
        (tmp_path / "config").write_text(config if isinstance(config, str) else json.dumps(config))
        return cli(command, f"--simulate={profile}", "--node-name=n", f"--config-file={tmp_path}/config", *arguments)

    return run


def hiding(*indexes):
    return {"nodeconfig": [{"name": "n", "filterdevices": {"index": indexes}}]}


def test_both_commands_take_the_nodes_labels(check):
    labels = "--node-labels=kubernetes.io/os=linux,node-role.kubernetes.io/worker=,pool=notebooks"
    assert check("discover", BY_POOL, "-o=json").json["resources"] == {GPU: 40}
    assert check("discover", BY_POOL, "-o=json", labels).json["resources"] == {GPU: 12}
    settings = check("config", BY_POOL, "-o=json", labels).json["settings"]
    assert [setting["value"] for setting in settings if setting["key"] == "deviceSplitCount"] == [3]


@pytest.mark.parametrize(("labels", "shares"), [("zone=a", 12), ("pool=training", 40), ("pool-", 40)])
def test_given_labels_change_those_that_the_daemon_last_saw(check, tmp_path, labels, shares):
    machine = Machine.create(tmp_path / "machine", "l4")
    state = StateDirectory(tmp_path / "state", SimulatedHost(machine).identity())
    state.file("node").save({"labels": {"pool": "notebooks"}})
    found = check("discover", BY_POOL, "-o=json", f"--node-labels={labels}", profile=machine.folder)
    assert found.json["resources"] == {GPU: shares}


@pytest.mark.parametrize("labels", ["pool", "pool: a", "pool==a", "=a"])
def test_a_malformed_label_is_refused(check, labels):
    answer = check("discover", BY_POOL, f"--node-labels={labels}")
    assert answer.status == 2
    assert "KEY=VALUE" in answer.err


@pytest.mark.parametrize("command", ["config", "discover"])
@pytest.mark.parametrize(
    ("config", "profile", "reason"),
    [
        (hiding(0, 1, 2, 3), "l4", "filterdevices"),
        ("nvidia: {deviceSplitCount: many}", "l4", "deviceSplitCount"),
        ("nvidia: {deviceSplitCount: many}", "l4+910b3", "deviceSplitCount"),
        ("{}", "gb10", "preConfiguredDeviceMemory"),
    ],
)
def test_a_config_that_offers_nothing_exits_with_1_and_says_why(check, command, config, profile, reason):
    answer = check(command, config, profile=profile)
    assert answer.status == 1
    assert reason in answer.out + answer.err


@pytest.mark.parametrize("command", ["config", "discover"])
@pytest.mark.parametrize(("config", "profile"), [(hiding(0, 1, 2), "l4"), (hiding(0, 1, 2, 3), "l4+910b3")])
def test_a_config_that_leaves_a_device_on_offer_passes(check, command, config, profile):
    assert check(command, config, profile=profile).status == 0


def test_config_checks_a_file_on_a_machine_without_those_devices(check):
    assert check("config", hiding(0), "--vendors=nvidia", profile="910b3").status == 0


def test_config_warns_of_a_filter_that_matches_no_device(check):
    (warning,) = check("config", hiding(9), "-o=json").json["warnings"]
    assert "9" in warning
