"""`why` on what the real kubelet says of a pod that it rejects, and on a running pod whose card dies."""

import os

from hami_plugin.model.description import DEVICES
from hami_plugin.simulation.stage import wait_for
from tests.support.pods import GPU, pod


def test_a_dead_card_is_named_for_the_pod_on_it_and_for_the_one_that_it_turned_away(node, cli):
    node.start("t4", "--scheduler=none")
    wait_for(lambda: node.allocatable(GPU), "the card")
    node.run(pod("first", {GPU: 1}))
    wait_for(lambda: "default/first" in node.annotations()[DEVICES], "the holder to show")
    node.machine.set_fault("nvidia", 0, "ecc")
    wait_for(lambda: not node.allocatable(GPU) and '"fault"' in node.annotations()[DEVICES], "the fault to show")
    said = node.refusal(pod("second", {GPU: 1})).partition(": ")[2]
    first, second = cli("why", "-o", "json", f"--kubeconfig={os.environ['KUBECONFIG']}").json["pods"]
    assert (first["cause"], "ECC" in first["message"]) == ("DeviceFaulty", True), first
    assert (second["cause"], "ECC" in second["message"], said in second["message"]) == ("KubeletRejected", True, True)
