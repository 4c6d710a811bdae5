import json

import pytest


@pytest.fixture
def ask(cli, tmp_path):
    """Runs a command on a saved cluster."""

    def run(command, items, *arguments):
        (tmp_path / "cluster").write_text(json.dumps({"kind": "List", "items": items}))
        return cli(command, "-f", tmp_path / "cluster", *arguments)

    return run
