"""The image references that Helm renders from the chart."""

import os
import re

import pytest

from hami_plugin import __version__
from tests.cluster.conftest import peer
from tests.cluster.images import ROOT, SYSTEM, helm
from tests.cluster.node import sh

REMEDY = "--set-string image.tag="
TAGS = ["0", "42", "1.0", "1.10", "0123456", "1234567", "12345e3", "1234567890" * 4]


def render(*arguments):
    return sh("sh", "-c", 'helm template "$@" 2>&1', "-", ROOT / "charts/hami-plugin", *arguments, check=False)


def test_a_numeric_tag_is_rendered_as_written_or_refused_with_the_remedy(node):
    values = node.folder / "values.yaml"
    for tag in TAGS:
        assert f"image: localhost/hami-plugin:{tag}\n" in render(f"--set=image.tag={tag}")
        values.write_text(f"image: {{tag: '{tag}'}}")
        assert f"image: localhost/hami-plugin:{tag}\n" in render("-f", values)
        values.write_text(f"image: {{tag: {tag}}}")
        assert REMEDY in render("-f", values)
    assert "hami-plugin@sha256:" in render("-f", values, f"--set=image.digest=sha256:{'0' * 64}")
    assert f"image: localhost/hami-plugin:{__version__}\n" in render("--set=image.tag=null")


def test_upstreams_images_get_their_registry_and_a_mirror_stays_as_it_is(node):
    short = "limiters.nvidia.image=projecthami/b:1"
    rendered = render(f"--set={short},limiters.ascend.image=mirror.example/projecthami/c:1")
    assert set(re.findall(r"image: (.*projecthami.*)", rendered)) == {
        "docker.io/projecthami/b:1",
        "mirror.example/projecthami/c:1",
    }


@peer("RELEASED_CHART")
@pytest.mark.parametrize(("tag", "expected"), [("v1", "image: localhost/hami-plugin:v1\n"), ("1234567", REMEDY)])
def test_an_upgrade_that_reuses_the_released_charts_values(node, tag, expected):
    assert "deployed" in helm("install", "kube-system", f"image.tag={tag}", chart=os.environ["RELEASED_CHART"])
    node.cleanups.callback(sh, "helm", "uninstall", "ours", "-n", "kube-system")
    upgrade = 'helm upgrade ours "$1" -n kube-system --reuse-values 2>&1 && helm get manifest ours -n kube-system'
    said = sh("sh", "-c", upgrade, "-", ROOT / "charts/hami-plugin", check=False)
    assert expected in said
    assert "image: projecthami/" not in said


@peer("RELEASED_CHART")
def test_an_upgrade_that_reuses_values_removes_the_monitor_and_the_right_on_config_maps(node):
    def leftovers():
        account = "--as=system:serviceaccount:kube-system:ours"
        may_list = sh("kubectl", "auth", "can-i", "list", "configmaps", "-A", account, check=False) == "yes\n"
        return "ours-vgpu-monitor" in sh(*SYSTEM, "get", "daemonsets"), may_list

    assert "deployed" in helm("install", "kube-system", "vgpuMonitor.enabled=true", chart=os.environ["RELEASED_CHART"])
    node.cleanups.callback(sh, "helm", "uninstall", "ours", "-n", "kube-system")
    assert leftovers() == (True, True)
    sh("helm", "upgrade", "ours", ROOT / "charts/hami-plugin", "-n", "kube-system", "--reuse-values")
    assert leftovers() == (False, False)
