"""Each piece of news raises one Event."""

import asyncio
from unittest import mock

from hami_plugin.model.problems import Problem
from hami_plugin.node.problems import Reporter
from tests.support.clocked import clocked
from tests.support.in_process import InProcessNode


def test_a_problem_is_told_when_it_begins_and_when_it_ends():
    events = mock.Mock()
    reporter, problem = Reporter(events), Problem("LimiterMissing", "it is not there")
    for problems in ([problem], [problem], []):
        reporter.update("node", problems)
    assert [call.args[0] for call in events.on_node.call_args_list] == ["LimiterMissing", "ProblemResolved"]


@clocked
async def test_the_source_of_the_settings_is_told_once_and_only_for_vendors_that_the_node_has(bench, tmp_path):
    node = await InProcessNode(bench("t4", config="nvidia: {deviceSplitCount: 3}")).start()
    await asyncio.sleep(30)
    assert node.events("Configured") == [f"nvidia: settings come from {tmp_path}/config.yaml"]


@clocked
async def test_a_broken_config_is_reported_only_for_vendors_that_the_node_has(bench):
    node = await InProcessNode(bench("t4", config="nvidia: [")).start()
    assert [(problem.vendor, problem.code) for problem in node.core.reporter.current] == [("nvidia", "ConfigInvalid")]
