import asyncio

from hami_plugin.host.processes import Answer
from hami_plugin.host.system import Host, Tool
from tests.support.clocked import clocked


class SlowHost(Host):
    def __init__(self):
        super().__init__(timeout=3)
        self.history = []

    async def execute(self, tool, arguments, stdin):
        self.history.append(f"{arguments[0]} begins")
        await asyncio.sleep(2)
        self.history.append(f"{arguments[0]} ends")
        return Answer(0, "")


@clocked
async def test_an_exclusive_caller_overlaps_no_other_call_of_its_tool_and_costs_them_no_time_of_their_deadline():
    host = SlowHost()

    async def call(after, tool, name):
        await asyncio.sleep(after)
        await host.run(Tool(tool), name)

    others = asyncio.gather(call(0, "smi", "early"), call(1.5, "smi", "late"), call(2.5, "another", "unrelated"))
    await asyncio.sleep(1)
    async with host.exclusively("smi"):
        await host.run(Tool("smi"), "reset")
    await others
    assert host.history == [
        *("early begins", "early ends", "reset begins", "unrelated begins"),
        *("reset ends", "late begins", "unrelated ends", "late ends"),
    ]
