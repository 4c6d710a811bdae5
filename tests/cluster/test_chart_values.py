"""The values that platform teams expect of a chart, rendered by Helm and judged by a real API server."""

import json

import pytest
import yaml

from tests.cluster.accounts import CHART, rendered
from tests.cluster.images import helm
from tests.cluster.node import sh

EVERYTHING = (
    "scheduler=dra",
    "repair=reset",
    "cleanupNode=node-1",
    *(f"{part}.enabled=true" for part in ("networkPolicy", "podMonitor", "prometheusRule", "dashboard")),
)
NEEDS_CRDS = "PodMonitor", "PrometheusRule"
pytestmark = pytest.mark.usefixtures("node")


def of_kind(documents, kind):
    return [document for document in documents if document["kind"] == kind]


def daemon_set(documents):
    return of_kind(documents, "DaemonSet")[0]


def assert_accepted(documents):
    built_in = [document for document in documents if document["kind"] not in NEEDS_CRDS]
    said = sh("kubectl", "apply", "--dry-run=server", "-f", "-", stdin=yaml.safe_dump_all(built_in))
    assert said.count("(server dry run)") == len(built_in)


def test_overrides_rename_every_object_and_common_labels_reach_all_but_selectors():
    for release, value, name in (
        ("prod", "nameOverride=gpus", "prod-gpus"),
        ("prod-gpus", "nameOverride=gpus", "prod-gpus"),
        ("prod", "fullnameOverride=gpus", "gpus"),
    ):
        assert rendered(release, value, *EVERYTHING) == rendered(name, *EVERYTHING)
    longest = rendered("a", f"fullnameOverride={'x' * 53}", "repair=reset", "dashboard.enabled=true")
    assert_accepted(longest)
    assert "longer than 53" in helm("template", "any", f"nameOverride={'x' * 50}")

    labels = "commonLabels.team=7", r"commonLabels.app\.kubernetes\.io/name=other"
    documents = rendered("a", *labels, *EVERYTHING) + rendered("a", *labels)
    assert {document["metadata"]["labels"]["team"] for document in documents} == {"7"}
    for workload in of_kind(documents, "DaemonSet"):
        selector = {"app.kubernetes.io/name": workload["metadata"]["name"]}
        assert workload["spec"]["selector"] == {"matchLabels": selector}
        assert workload["spec"]["template"]["metadata"]["labels"].items() > (selector | {"team": "7"}).items()


def test_an_account_and_rights_of_ones_own_keep_the_policies():
    own = "serviceAccount.create=false", "serviceAccount.name=mine"
    documents = rendered("a", *own, *EVERYTHING)
    assert not of_kind(documents, "ServiceAccount")
    assert daemon_set(documents)["spec"]["template"]["spec"]["serviceAccountName"] == "mine"
    assert of_kind(documents, "Pod")[0]["spec"]["serviceAccountName"] == "mine"
    assert [subject["name"] for document in documents for subject in document.get("subjects", ())] == ["mine"] * 3

    documents = rendered("a", *own, "rbac.create=false", *EVERYTHING)
    assert not [document for document in documents if "Role" in document["kind"]]
    assert str(documents).count("== 'system:serviceaccount:kube-system:mine'") == 3
    (account,) = of_kind(rendered("a", "serviceAccount.annotations.role=arn"), "ServiceAccount")
    assert account["metadata"]["annotations"] == {"role": "arn"}
    assert "set serviceAccount.name" in helm("template", "any", "serviceAccount.create=false")
    assert "must not be default" in helm("template", "any", "serviceAccount.name=default")


def test_the_update_strategy_surges_unless_another_is_chosen_in_full():
    pace = "updateStrategy.rollingUpdate"
    for values, expected in (
        (["updateStrategy=null"], {"maxSurge": "10%", "maxUnavailable": 0}),
        ([f"{pace}.maxSurge=1"], {"maxSurge": 1, "maxUnavailable": 0}),
        ([f"{pace}.maxSurge=0", f"{pace}.maxUnavailable=2"], {"maxSurge": 0, "maxUnavailable": 2}),
        (["updateStrategy.type=OnDelete"], None),
    ):
        workload = daemon_set(rendered("a", *values))
        assert workload["spec"]["updateStrategy"].get("rollingUpdate") == expected
        assert_accepted([workload])
    for half in ("maxUnavailable=1", "maxSurge=0%"):
        assert "Exactly one of maxSurge" in helm("template", "any", f"{pace}.{half}")


def test_the_rules_and_the_dashboard_are_installed_as_they_are_in_the_files():
    alerts, recording = (
        yaml.safe_load((CHART / "files" / name).read_text())["groups"]
        for name in ("alerts.yaml", "recording-rules.yaml")
    )
    for switch, groups in (
        ("alerts=true", alerts + recording),
        ("alerts=false", recording),
        ("recordingRules=false", alerts),
    ):
        documents = rendered("a", "prometheusRule.enabled=true", f"prometheusRule.{switch}")
        assert of_kind(documents, "PrometheusRule")[0]["spec"] == {"groups": groups}
    neither = (f"prometheusRule.{part}" for part in ("enabled=true", "alerts=false", "recordingRules=false"))
    assert "are both false" in helm("template", "any", *neither)

    (board,) = of_kind(rendered("a", "dashboard.enabled=true", "dashboard.namespace=default"), "ConfigMap")
    assert json.loads(board["data"]["hami-plugin.json"]) == json.loads((CHART / "files/dashboard.json").read_text())
    assert (board["metadata"]["namespace"], board["metadata"]["labels"]["grafana_dashboard"]) == ("default", "1")
    assert_accepted([board])

    # `helm upgrade --reuse-values` passes none of the values that the earlier chart lacked.
    added = "nameOverride fullnameOverride commonLabels serviceAccount rbac prometheusRule dashboard"
    assert rendered("a", *(f"{name}=null" for name in added.split())) == rendered("a")


def test_a_list_limits_the_device_classes():
    classes = of_kind(rendered("a", "scheduler=dra", "deviceClasses={mig.nvidia.com}"), "DeviceClass")
    assert [document["metadata"]["name"] for document in classes] == ["mig.nvidia.com"]
    assert "cannot make. Choose from" in helm("template", "any", "scheduler=dra", "deviceClasses={mig.nvidia.org}")
