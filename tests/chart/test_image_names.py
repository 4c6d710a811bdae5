"""Every image that we name has its registry, since CRI-O 1.34 and later can refuse a short name."""

import re
from pathlib import Path

from hami_plugin.diagnostics.verify import manifests

ROOT = Path(__file__).parents[2]


def test_no_image_has_a_short_name():
    files = [ROOT / "daemonset.yaml", ROOT / "charts/hami-plugin/values.yaml", *(ROOT / "examples").rglob("*.yaml")]
    images = {name for file in files for name in re.findall(r"(?:image|repository): +(\S+)", file.read_text())}
    images |= {*re.findall(r"BASE_IMAGE=(\S+)", (ROOT / "Dockerfile").read_text()), manifests.USUAL_IMAGE}
    assert {name.partition("/")[0] for name in images} == {"docker.io", "ghcr.io", "localhost"}
