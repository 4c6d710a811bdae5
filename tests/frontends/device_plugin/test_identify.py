"""Which pod is served when the copy, the API server and the kubelet tell different stories."""

import asyncio
from types import SimpleNamespace

import pytest

from hami_plugin import clock
from hami_plugin.errors import Refusal
from hami_plugin.frontends.device_plugin.identify import Identifier, Unidentified
from tests.node.test_ledger import Books
from tests.support.clocked import Cluster, clocked
from tests.support.pods import GPU, container, pod

PATIENCE = 12


class Scene(Books):
    def __init__(self, cluster, folder):
        super().__init__(cluster, folder)
        self.listing = {"default/p": set()}

        self.other_devices, self.asked = {}, 0

        async def pods():
            self.asked += 1
            return {
                name: {(each, GPU) for each in served} for name, served in self.listing.items()
            } | self.other_devices

        kubelet = SimpleNamespace(pods=pods)
        checkpoint = SimpleNamespace(read=lambda force: SimpleNamespace(entries=self.entries if force else None))
        self.identifier = Identifier(cluster, kubelet, checkpoint, self.ledger, self.source)

    def bind(self, name="p", *containers, seen=True, **status):
        bound = self.cluster.bind(pod(name, *(containers or [{GPU: 1}])), **status)
        if seen:
            self.cluster.deliver()
        return bound

    def throttle(self):
        self.cluster.status = lambda method, path: 429

    async def identify(self, **named):
        """The uid, and the seconds that it took."""
        began = clock.now()
        found = await self.identifier.identify(GPU, 1, began + PATIENCE, **named)
        return found.pod.uid, round(clock.now() - began)


@clocked
async def test_the_usual_case_takes_one_read_even_before_the_watch_has_shown_the_pod(tmp_path):
    scene = Scene(await Cluster().connect(), tmp_path)
    bound, scene.cluster.calls = scene.bind(seen=False), []
    assert await scene.identify() == (bound.uid, 0)
    assert [path for _, _, path in scene.cluster.calls] == ["/api/v1/namespaces/default/pods/p"]


@clocked
async def test_a_namesake_behind_a_started_copy_is_not_taken_for_a_rejected_neighbour(tmp_path):
    scene = Scene(await Cluster().connect(), tmp_path)
    scene.bind(phase="Running", startTime="then")
    scene.bind("rejected")
    scene.cluster.delete("p")
    second = scene.bind(seen=False)
    scene.listing["default/rejected"] = set()
    status = {"status": {"phase": "Failed"}}
    asyncio.get_running_loop().call_later(2, scene.cluster.store.patch, "pods", "rejected", status)
    assert await scene.identify() == (second.uid, 2)


@pytest.mark.parametrize("served", [True, False])
@clocked
async def test_a_lagging_watch_gets_all_the_time_to_bring_the_namesake(tmp_path, served):
    scene = Scene(await Cluster().connect(), tmp_path)
    first = scene.bind()
    if served:
        scene.grant(first, 100)
    scene.throttle()
    scene.cluster.delete("p")
    second = scene.bind(seen=False)
    asyncio.get_running_loop().call_later(PATIENCE - 1, scene.cluster.deliver)
    assert await scene.identify() == (second.uid, PATIENCE)


@pytest.mark.parametrize("doubt", ["granted", "refused", "cut", "quiet", "unknown name", "two", "optional"])
@clocked
async def test_the_copy_alone_is_not_believed(tmp_path, doubt):
    scene = Scene(await Cluster().connect(), tmp_path)
    bound = scene.bind()
    scene.throttle()
    if doubt == "granted":
        scene.grant(bound, 100)
    if doubt == "refused":
        scene.source.record_refusal(bound)
    if doubt == "cut":
        scene.cluster.pods.error = "cut"
    if doubt == "quiet":
        await asyncio.sleep(4)
    if doubt in ("unknown name", "two"):
        scene.listing[scene.bind("q", seen=doubt == "two").key] = set()
    with pytest.raises(Unidentified, match="status 429"):
        await scene.identify(trust_watch=doubt != "optional")


@clocked
async def test_a_later_container_needs_no_api_server_since_the_kubelet_shows_the_uid(tmp_path):
    scene = Scene(await Cluster().connect(), tmp_path)
    bound = scene.bind("p", container({GPU: 1}), container({GPU: 1}, "second"))
    scene.enter(bound.uid)
    scene.listing["default/p"] = {"main"}
    scene.throttle()
    scene.cluster.pods.error = "cut"
    assert await scene.identify() == (bound.uid, 0)


@clocked
async def test_a_namesake_on_another_node_is_not_served(tmp_path):
    scene = Scene(await Cluster().connect(), tmp_path)
    scene.cluster.store.put("pods", pod("p", {GPU: 1}, nodeName="node-2"))
    scene.cluster.status = lambda method, path: 500 if "?" in path else None
    with pytest.raises(Unidentified):
        await scene.identify()


@pytest.mark.parametrize(
    ("name", "was_there", "cause"),
    [("p", False, "probably deleted"), ("p-node-1", False, "is a static pod"), ("p-node-1", True, "probably deleted")],
)
@clocked
async def test_a_listed_pod_that_the_api_lacks_never_gets_a_running_pods_share(tmp_path, name, was_there, cause):
    scene = Scene(await Cluster().connect(), tmp_path)
    if was_there:
        scene.cluster.delete(scene.bind(name).name)
    scene.bind("running", phase="Running", startTime="then")
    scene.listing = {"default/running": set(), f"default/{name}": set()}
    with pytest.raises(Refusal, match=cause):
        await scene.identify()


@clocked
async def test_a_namesake_that_is_still_queued_is_no_candidate(tmp_path):
    scene = Scene(await Cluster().connect(), tmp_path)
    admitted, _ = scene.bind(), scene.bind("replaced")
    scene.other_devices = {"default/replaced": {("main", "example.com/other")}}
    assert await scene.identify() == (admitted.uid, 0)


@clocked
async def test_the_kubelet_is_not_asked_where_that_could_hand_an_id_out_twice(tmp_path):
    scene = Scene(await Cluster().connect(), tmp_path)
    bound = scene.bind()
    assert ((await scene.identify(may_list=False))[0], scene.asked) == (bound.uid, 0)
