"""The CDI specs that force a container's variables. The runtime reloads its specs at each change in their folder."""

from hami_plugin.frontends.device_plugin.forced_env import ForcedEnv
from hami_plugin.model.allocation import ContainerEdits


def test_edits_that_force_nothing_get_no_spec(tmp_path):
    edits = ContainerEdits(env={"A": "1"})
    ForcedEnv(tmp_path).add_to(edits)
    ForcedEnv(tmp_path).write_spec(edits)
    assert (edits, list(tmp_path.iterdir())) == (ContainerEdits(env={"A": "1"}), [])


def test_a_spec_that_is_in_place_is_not_written_again(tmp_path):
    edits = ContainerEdits(forced_env={"A": "1"})
    ForcedEnv(tmp_path).add_to(edits)
    (spec,) = tmp_path.iterdir()
    inode = spec.stat().st_ino
    ForcedEnv(tmp_path).write_spec(edits)
    assert spec.stat().st_ino == inode
