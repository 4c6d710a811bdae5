"""The daemon's access to its own Node and to that node's pods."""

from collections.abc import Mapping

from hami_plugin.errors import ApiError
from hami_plugin.kube.api import JSON_PATCH, Api, Body, node_path, pod_path
from hami_plugin.kube.events import Events
from hami_plugin.kube.informer import Informer
from hami_plugin.model.pods import Json, Node, Pod


class NodeClient:
    """The watched copies of this Node and its pods, and the requests that read and change them."""

    def __init__(self, api: Api, node_name: str) -> None:
        self.api = api
        self.node_name = node_name
        self.nodes = Informer(api, "/api/v1/nodes", f"metadata.name={node_name}", Node.parse)
        self.pods = Informer(api, "/api/v1/pods", f"spec.nodeName={node_name}", Pod.parse)
        self.events = Events(api, node_name)

    def start(self) -> None:
        self.nodes.start()
        self.pods.start()

    @property
    def node(self) -> Node | None:
        return self.nodes.items.get(self.node_name)

    @property
    def trouble(self) -> str | None:
        """Why the copies cannot be trusted now, or None if they can."""
        missing = None if self.node else f"the cluster has no node named {self.node_name}; check --node-name"
        return self.nodes.error or self.pods.error or missing

    async def read_node(self) -> Node:
        return self.nodes.put(await self.api.call("GET", node_path(self.node_name)))

    async def patch_node(self, patch: Body, subresource: str = "", kind: str = "") -> Node:
        return self.nodes.put(await self.api.call("PATCH", node_path(self.node_name) + subresource, patch, kind))

    async def swap_annotation(self, key: str, old: str | None, new: str | None) -> bool:
        """Changes a Node annotation only if it still has the old value, and returns whether it did.

        A condition on the resourceVersion would fail at any other write to the Node.
        """
        path = "/metadata/annotations/" + key.replace("~", "~0").replace("/", "~1")
        change = {"op": "remove", "path": path} if new is None else {"op": "add", "path": path, "value": new}
        try:
            await self.patch_node([{"op": "test", "path": path, "value": old}, change], kind=JSON_PATCH)
        except ApiError as error:
            if error.status != 422 or (await self.read_node()).annotations.get(key) == old:
                raise
            return False
        return True

    async def check_may_write(self) -> None:
        """Raises ApiError unless the Node and pods can be patched. Authorisation comes before the 404."""
        await self.api.call("PATCH", node_path(self.node_name) + "?dryRun=All", {})
        await self.api.call_unless_absent("PATCH", pod_path("default/hami-plugin-access-check") + "?dryRun=All", {})

    async def read_pod(self, key: str) -> Pod:
        return self._keep(await self.api.call("GET", pod_path(key)))

    async def annotate_pod(self, pod: Pod, annotations: Mapping[str, str]) -> Pod:
        """Patches a pod's annotations. The uid in the patch makes it fail on a new pod with the same name."""
        patch = {"metadata": {"uid": pod.uid, "annotations": annotations}}
        return self._keep(await self.api.call("PATCH", pod_path(pod.key), patch))

    def _keep(self, raw: Json) -> Pod:
        return self.pods.put(raw) if raw["spec"].get("nodeName") == self.node_name else Pod.parse(raw)
