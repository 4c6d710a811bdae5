"""The checks and warnings where a share's pod or container is not known, or a request spans devices."""

from dataclasses import replace
from unittest import mock

import pytest

from hami_plugin.errors import TemporaryConflict
from hami_plugin.model.allocation import Share
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.node import checks
from hami_plugin.node.problems import Reporter
from tests.support.values import allocation, claim, device, made, resource

ME, OTHER = made("me"), made("other")


def test_an_unknown_container_is_taken_to_run_beside_the_others_of_its_pod():
    assert checks.runs_beside(allocation(ME), ME, None)


def test_a_container_that_its_pod_lacks_is_not_counted_since_no_scheduler_counts_it():
    assert checks.check_capacity([claim(ME, 60)], [replace(allocation(OTHER, 60), container=None)]) is None


def test_a_core_is_taken_only_on_its_own_device():
    both = resource(device(0), device(1))
    shares = Share("d0", slots=frozenset({0})), Share("d1", slots=frozenset({1}))
    request = replace(claim(ME, of=both), shares=shares, devices=both.devices)
    assert checks.check_capacity([request], [allocation(OTHER, slots=[1])]) is None


def test_a_claims_core_is_waited_for_since_the_scheduler_frees_it_before_the_kubelet_does():
    request = replace(claim(ME), shares=(Share("d0", slots=frozenset({0}), booking="claim/0"),))
    with pytest.raises(TemporaryConflict, match=r"core 0 of d0 is held by ns/other$"):
        checks.check_capacity([request], [allocation(OTHER, slots=[0])])


def test_only_known_pods_are_warned_of_a_fault_and_only_once():
    events = mock.Mock()
    reporter = Reporter(events)
    for _ in range(2):
        reporter.warn_holders(
            {"d0": device(fault=Fault("it smokes", Remedy.RESET))},
            [replace(allocation(OTHER), pod=None), allocation(ME)],
        )
    assert [call.args[0] for call in events.on_pod.call_args_list] == [ME]
