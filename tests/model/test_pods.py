"""What a pod's status says of the progress of its init containers."""

import pytest

from hami_plugin.model.pods import UNKNOWN_VALUE, Pod, Role

RUNNING = {"running": {}}
WAITING = {"waiting": {"reason": "PodInitializing"}}


def ended(code):
    return {"terminated": {"exitCode": code}}


def parsed(role, *statuses):
    entry = {"name": "one", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    if role is Role.SIDECAR:
        entry["restartPolicy"] = "Always"
    section = "container" if role is Role.REGULAR else "initContainer"
    status = {f"{section}Statuses": [{"name": "one", **status} for status in statuses]}
    (container,) = Pod.parse(
        {"metadata": {"name": "pod"}, "spec": {f"{section}s": [entry]}, "status": status}
    ).containers
    assert container.role is role
    return container


@pytest.mark.parametrize(
    ("status", "done", "rerun"),
    [
        pytest.param({"state": WAITING}, False, False, id="not started"),
        pytest.param({"state": RUNNING, "restartCount": 0}, False, False, id="first run"),
        pytest.param({"state": ended(0)}, True, False, id="completed"),
        pytest.param({"state": ended(1)}, False, False, id="failed"),
        pytest.param({"state": RUNNING, "restartCount": 1, "lastState": ended(1)}, False, False, id="retried"),
        pytest.param({"state": RUNNING, "restartCount": 1, "lastState": ended(0)}, False, True, id="after a reboot"),
        pytest.param({"state": RUNNING, "restartCount": 1}, False, True, id="earlier run collected"),
        pytest.param({"state": ended(0), "restartCount": 1, "lastState": ended(0)}, True, False, id="completed again"),
    ],
)
def test_an_init_container_is_done_only_while_its_last_run_has_succeeded(status, done, rerun):
    container = parsed(Role.INIT, status)
    assert (container.done, container.rerun) == (done, rerun)


@pytest.mark.parametrize("role", [Role.SIDECAR, Role.REGULAR])
@pytest.mark.parametrize("status", [{"state": ended(0)}, {"state": RUNNING, "restartCount": 1, "lastState": ended(0)}])
def test_a_container_that_can_be_restarted_keeps_its_share(role, status):
    container = parsed(role, status)
    assert (container.done, container.rerun) == (False, False)


def test_the_status_of_another_init_container_says_nothing():
    assert not parsed(Role.INIT, {"name": "other", "state": ended(0)}, {"state": RUNNING}).done


@pytest.mark.parametrize("role", Role)
def test_a_container_is_stopped_only_when_its_status_says_so(role):
    assert not parsed(role).stopped
    assert [parsed(role, {"state": state}).stopped for state in (WAITING, RUNNING, ended(0))] == [True, False, True]


def test_only_a_variable_that_the_kubelet_fills_in_is_unknown():
    env = [{"name": "A", "value": "1"}, {"name": "B", "valueFrom": {"secretKeyRef": {"name": "b", "key": "b"}}}]
    entry = {"name": "one", "env": env, "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    pod = Pod.parse({"metadata": {"name": "pod"}, "spec": {"containers": [entry]}})
    assert pod.containers[0].env == {"A": "1", "B": UNKNOWN_VALUE}
