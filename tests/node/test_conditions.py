"""The Node's conditions that tell of faults, and what `inspect` makes of them."""

import pytest

from hami_plugin.model import conditions
from hami_plugin.model.conditions import HEALTHY
from hami_plugin.model.description import DesiredNode
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.model.problems import unhealthy
from hami_plugin.simulation.stage import wait_for
from tests.node.test_writer import fail_once, writer_of
from tests.support.clocked import clocked
from tests.support.pods import cards

EKS = "AcceleratedHardwareReady"


def wanted(remedy=Remedy.REBOOT, from_device=True, hidden=(), replacement=EKS, evidence="it smokes"):
    problem = unhealthy("toy", "d0", Fault(evidence, remedy, from_device), "d0")
    return conditions.wanted([problem], hidden, replacement)


def on_node(node):
    return {condition["type"]: condition for condition in node.api.node["status"].get("conditions", ())}


def status(node, name=HEALTHY):
    return on_node(node).get(name, {}).get("status")


@pytest.mark.parametrize(
    ("given", "replaced"),
    [
        ({}, True),
        ({"remedy": Remedy.SERVICE}, True),
        ({"remedy": Remedy.RESET}, False),
        ({"from_device": False}, False),
        ({"hidden": ["d0"]}, False),
        ({"replacement": ""}, False),
    ],
)
def test_when_a_cloud_is_asked_to_replace_the_node(given, replaced):
    assert {name: condition.status for name, condition in wanted(**given).items()} == dict.fromkeys(
        [HEALTHY, EKS] if replaced else [HEALTHY], "False"
    )


def test_the_transition_time_moves_only_with_the_status():
    healthy, faulty, worse = conditions.wanted([], (), ""), wanted(Remedy.RESET), wanted(replacement="")
    moved = []
    for before, after in (({}, faulty), (healthy, faulty), (faulty, worse), (worse, healthy)):
        (entry,) = conditions.patch({name: condition.message for name, condition in before.items()}, after, "now")
        moved.append("lastTransitionTime" in entry)
    assert moved == [True, True, False, True]


def test_only_our_own_condition_is_removed():
    healthy = conditions.wanted([], (), EKS)
    messages = {HEALTHY: healthy[HEALTHY].message, EKS: "the agent's"}
    assert conditions.patch(messages, healthy, "now") == []
    messages[EKS] = wanted()[EKS].message
    assert conditions.patch(messages, healthy, "now") == [{"type": EKS, "$patch": "delete"}]


def test_evidence_cannot_add_an_entry():
    message = wanted(evidence="x | d1 (remedy: reset): y")[HEALTHY].message
    assert list(conditions.faults_in({HEALTHY: message})) == ["d0"]


@pytest.mark.parametrize("name", ["Ready", "DiskPressure", HEALTHY, "two words"])
def test_a_condition_that_is_not_for_us_to_write_is_refused(cli, name):
    result = cli("discover", "--simulate=t4", f"--replace-condition={name}")
    assert (result.status, EKS in result.err) == (2, True)


@pytest.mark.parametrize(("described", "calls", "codes"), [({"labels": {}}, 1, ["ConditionLeftOut"]), ({}, 0, [])])
@clocked
async def test_a_denied_condition_blocks_nothing_and_only_the_describing_daemon_writes_one(described, calls, codes):
    cluster, writer = await writer_of(DesiredNode(description=described))
    cluster.status = lambda method, path: 403
    writer.want_health(wanted())
    for _ in range(3):
        await writer.sync()
    assert (len(cluster.calls), writer.trouble) == (calls, None)
    assert [problem.code for problem in writer.problems if not problem.blocking] == codes


@clocked
async def test_a_condition_is_written_again_as_soon_as_an_outage_ends():
    cluster, writer = await writer_of(DesiredNode(description={"labels": {}}))
    fail_once(cluster, 503)
    writer.want_health(wanted())
    await writer.sync()
    assert (bool(writer.trouble), writer.problems) == (True, [])
    await writer.sync()
    assert (len(cluster.calls), writer.trouble) == (2, None)


def test_the_conditions_and_inspect_follow_a_fault(scene, cli):
    node = scene("pcie")
    kubeconfig = f"--kubeconfig={node.folder}/kubeconfig"
    node.machine.set_fault("nvidia", 7, "unlisted")
    node.machine.set_fault("nvidia", 1, "ecc")
    daemon = node.start(node.limiters, f"--replace-condition={EKS}")
    wait_for(lambda: (status(node), status(node, EKS)) == ("False", "False"))
    assert f"{cards(node.machine)[1]} (remedy: reset): it has uncorrected" in on_node(node)[HEALTHY]["message"]
    result = cli("inspect", "-o", "json", kubeconfig)
    card, unlisted = (
        finding for finding in result.json["nodes"][0]["findings"] if finding["code"] == "DeviceUnhealthy"
    )
    assert (result.status, card["severity"], card["remedy"]) == (1, "fault", "reset the device")
    assert (unlisted["severity"], unlisted["message"][:30]) == ("fault", "0000:88:00.0 (remedy: reboot):")
    for index in (1, 7):
        node.machine.set_fault("nvidia", index, None)
    wait_for(lambda: (status(node), status(node, EKS)) == ("True", None))
    daemon.stop()
    cli("cleanup", *(argument for argument in node.arguments))
    assert status(node) is None
