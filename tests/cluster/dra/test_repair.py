from hami_plugin.kube.api import RESOURCES
from tests.cluster import repairing
from tests.support.claims import GPUS, request, user
from tests.support.pods import pod


def test_a_card_under_a_budget_is_emptied_reset_and_claimed_again(dra, node):
    node.simulate("pcie")
    repairing.keep_cards(node, 3)
    dra.start(None, "--repair=reset")
    node.apply(
        {
            "apiVersion": RESOURCES.removeprefix("/apis/"),
            "kind": "ResourceClaimTemplate",
            "metadata": {"name": "share"},
            "spec": {"spec": {"devices": {"requests": [request(GPUS, memory="16Gi", cores=60)]}}},
        }
    )
    template = pod("web", user("gpu"), resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "share"}])
    repairing.fail_a_card_under_a_budget(node, template, lambda seen: seen.env["SIMULATED_CDI_DEVICE"])
