import gc
import json
import os
from typing import NamedTuple

import pytest

from hami_plugin.cli import main
from tests.support.bench import Bench
from tests.support.dra_scene import DraScene
from tests.support.stage import Scene


def pytest_collection_finish():
    gc.freeze()  # what is loaded by now lives to the end, so no collection need look at it again


def _scenes(kind):
    made = []
    yield lambda *arguments: made.append(kind(*arguments)) or made[-1]
    for each in made:
        log = each.log
        each.close()
        print(log)
        assert "Traceback" not in log


@pytest.fixture
def scene():
    """Makes stand-in nodes: `scene("910b3")`."""
    yield from _scenes(Scene)


@pytest.fixture
def dra():
    """The same under DRA, for one driver: `dra("t4", GPUS)`."""
    yield from _scenes(DraScene)


@pytest.fixture
def bench(tmp_path):
    """Makes one vendor on simulated hardware, without a daemon: `bench("910b3")`."""
    return lambda *arguments, **settings: Bench(tmp_path, *arguments, **settings)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, away from the real machine's state."""

    def run(*arguments):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            for name in ("KUBECONFIG", "NODE_NAME"):
                patch.delenv(name, raising=False)
            patch.setenv("HAMI_PLUGIN_STATE_DIR", str(tmp_path / "state"))
            patch.setenv("HAMI_PLUGIN_KUBELET_DIR", str(tmp_path / "kubelet"))
            return Result(main(list(map(str, arguments))), *capsys.readouterr())

    for name in [name for name in os.environ if name.startswith("HAMI_PLUGIN_")]:
        monkeypatch.delenv(name)

    return run
