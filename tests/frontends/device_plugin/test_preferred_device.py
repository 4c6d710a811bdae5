"""A pod's choice of device where no scheduler makes one."""

from hami_plugin.model.description import PREFERRED_DEVICE
from tests.support.pods import GPU, cards, pod


def test_a_pod_gets_its_preferred_card_while_that_has_a_free_share(scene):
    node = scene("a100")
    card = cards(node.machine)
    node.start("--scheduler=none", "--device-split-count=2", node.limiters)
    wanted = [card[5], card[5], card[5], "no such card"]
    made = [pod(f"p{i}", {GPU: 1}, annotations={PREFERRED_DEVICE: name}) for i, name in enumerate(wanted)]
    usual = card[4]  # the neighbour of card 5, which leaves every other pair of cards whole
    assert [node.env(one)["NVIDIA_VISIBLE_DEVICES"] for one in made] == [card[5], card[5], usual, usual]
