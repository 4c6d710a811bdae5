import pytest


@pytest.fixture
def dra(node):
    """Runs inside `DRA=1 tests/cluster/one-node-cluster`."""
    from tests.cluster.dra.driving import Dra

    driven = Dra(node)
    yield driven
    driven.end_pods()
