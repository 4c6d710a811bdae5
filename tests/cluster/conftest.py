import os
import sys

import pytest


@pytest.fixture
def node(request, monkeypatch):
    if "CLUSTER_DIR" not in os.environ:
        reason = os.environ.get("NO_CLUSTER") or "these run inside tests/cluster/one-node-cluster; use scripts/test"
        (pytest.fail if os.environ.get("REQUIRE_CLUSTER") else pytest.skip)(reason)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    from tests.cluster.node import RealNode

    real, failed_before = RealNode(), request.session.testsfailed
    yield real
    if request.session.testsfailed > failed_before:
        for log in sorted(real.folder.glob("*log")):
            print(
                f"--- {log.name}",
                *(line[:260] for line in log.read_text(errors="replace").splitlines()[-15:]),
                sep="\n",
            )
    real.reset()


@pytest.fixture
def host(node):
    from tests.cluster.images import equip

    return equip(node)


def peer(*variables):
    """Marks a test that needs programs which are built outside the project."""
    unset = [name for name in variables if not os.environ.get(name)]
    return pytest.mark.skipif(bool(unset), reason=f"${' and $'.join(unset)} must name a peer; see CONTRIBUTING.md")
