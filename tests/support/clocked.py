"""The daemon's parts in one process, on a clock that jumps to the next timer instead of waiting for it."""

import asyncio
import copy
import functools
import selectors
from urllib.parse import urlsplit

from hami_plugin.errors import ApiError
from hami_plugin.kube.api import Api
from hami_plugin.kube.client import NodeClient
from hami_plugin.model.pods import Pod
from hami_plugin.simulation.api_server import Objects


class _JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._now, loop = 1000.0, self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                assert timeout is not None, "everything waits, and no timer is set"
                loop._now += timeout
                return super().select(0)

        super().__init__(Selector())

    def time(self):
        return self._now

    def run_in_executor(self, executor, function, *arguments):
        """Runs the function in the loop, since the clock would not wait for a thread."""

        async def run():
            return function(*arguments)

        return self.create_task(run())


def clocked(test):
    @functools.wraps(test)
    def run(*arguments, **named):
        with asyncio.Runner(loop_factory=_JumpingLoop) as runner:
            runner.run(test(*arguments, **named))

    return run


class Cluster(NodeClient):
    """A link to the stand-in's objects with no HTTP in between. The watch moves only when `deliver` is called."""

    def __init__(self):
        self.store, self.calls, self._delivered = Objects("node-1"), [], 0
        self.status, self.delay = lambda method, path: None, lambda method, path: 0
        super().__init__(self, "node-1")

    async def connect(self):
        for informer in (self.nodes, self.pods):
            await informer.refresh()
            informer.error = None
        return self

    async def call(self, method, path, body=None, kind=""):
        """The answer is made at once, and arrives after the delay."""
        self.calls.append((asyncio.get_running_loop().time(), method, path))
        status = self.status(method, path)
        if not status:
            status, answer = self.store.answer(method, urlsplit(path), copy.deepcopy(body) or {})
        await asyncio.sleep(self.delay(method, path) + 0.001)
        if status >= 300:
            raise ApiError(f"status {status}", status)
        return answer

    call_unless_absent = Api.call_unless_absent

    def deliver(self):
        for kind, change, item in self.store.changes[self._delivered :]:
            informer = self.pods if kind == "pods" else self.nodes
            informer._take_event(informer._parse(item), change == "DELETED")
        self._delivered = len(self.store.changes)

    def bind(self, pod, **status):
        return Pod.parse(self.store.put("pods", pod | {"spec": pod["spec"] | {"nodeName": "node-1"}, "status": status}))

    def delete(self, name):
        self.store.put("pods", self.store.objects["pods"][name], "DELETED")

    def annotate(self, annotations):
        self.store.patch("nodes", "node-1", {"metadata": {"annotations": annotations}})
        self.deliver()

    @property
    def annotations(self):
        return self.store.node["metadata"]["annotations"]
