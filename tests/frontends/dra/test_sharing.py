"""When one container can get the edits of two groups of requests."""

import pytest

from hami_plugin.errors import Refusal
from hami_plugin.frontends.dra.sharing import combined_groups
from hami_plugin.model.allocation import ContainerEdits, Mount
from hami_plugin.model.pods import Pod
from tests.support.claims import claiming_pod, user

POD = Pod.parse(claiming_pod("p", user("p/a", "p/b")))
USERS = [(POD, use) for use in POD.claims]


@pytest.mark.parametrize("group", ["a", "b"])
@pytest.mark.parametrize("edits", [ContainerEdits(env={"LIMIT": "1"}), ContainerEdits(mounts=[Mount("/in", "/out")])])
def test_a_variable_or_a_mount_in_either_group_is_a_collision(group, edits):
    plain = {"a": ContainerEdits(), "b": ContainerEdits()}
    assert combined_groups(plain, USERS) == {"a", "b"}
    with pytest.raises(Refusal, match="their settings would collide"):
        combined_groups(plain | {group: edits}, USERS)
