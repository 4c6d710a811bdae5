"""The node condition, `clear-fault` and a driver upgrade under DRA."""

from hami_plugin.simulation.stage import wait_for
from tests.node.test_conditions import status
from tests.node.test_driver_upgrade import LABEL, PAUSED
from tests.support.claims import GPUS


def test_a_fault_is_shown_and_cleared_and_an_upgrade_closes_the_cards(dra, cli):
    def open_cards():
        return sum(not card.get("taints") for card in node.published().values())

    node = dra("pcie", GPUS)
    node.serve()
    node.machine.log_fault("nvidia", 2, "xid119")
    wait_for(lambda: (status(node), open_cards()) == ("False", 7))
    assert cli("clear-fault", "node-1", "2", f"--kubeconfig={node.folder}/kubeconfig").status == 0
    wait_for(lambda: (status(node), open_cards()) == ("True", 8))
    for labels, count in ((PAUSED, 0), ({LABEL: "true"}, 8)):
        node.api.patch("nodes", node.api.node_name, {"metadata": {"labels": labels}})
        wait_for(lambda count=count: (status(node), open_cards()) == ("True", count))
