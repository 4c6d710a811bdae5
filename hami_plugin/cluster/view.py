"""This node's corner of the cluster."""

from collections.abc import Mapping

from hami_plugin.cluster.api import Api, node_path, pod_path
from hami_plugin.cluster.events import Events
from hami_plugin.cluster.mirror import Mirror
from hami_plugin.pods import Json, Node, Pod


class Cluster:
    def __init__(self, api: Api, node_name: str) -> None:
        self.api, self.node_name = api, node_name
        self.nodes = Mirror(api, "/api/v1/nodes", f"metadata.name={node_name}", Node.parse)
        self.pods = Mirror(api, "/api/v1/pods", f"spec.nodeName={node_name}", Pod.parse)
        self.events = Events(api, node_name)

    def start(self) -> None:
        self.nodes.start()
        self.pods.start()

    @property
    def node(self) -> Node | None:
        return self.nodes.items.get(self.node_name)

    @property
    def trouble(self) -> str | None:
        missing = None if self.node else f"the cluster has no node named {self.node_name}; check --node-name"
        return self.nodes.error or self.pods.error or missing

    async def read_node(self) -> Node:
        return self.nodes.put(await self.api.call("GET", node_path(self.node_name), timeout=2))

    async def patch_node(self, patch: Json, subresource: str = "", kind: str = "") -> Node:
        return self.nodes.put(await self.api.call("PATCH", node_path(self.node_name) + subresource, patch, kind))

    async def read_pod(self, key: str) -> Pod:
        return self._keep(await self.api.call("GET", pod_path(key), timeout=2))

    async def annotate_pod(self, pod: Pod, annotations: Mapping[str, str]) -> Pod:
        """The uid makes the patch fail on a namesake."""
        patch = {"metadata": {"uid": pod.uid, "annotations": annotations}}
        return self._keep(await self.api.call("PATCH", pod_path(pod.key), patch))

    def _keep(self, raw: Json) -> Pod:
        return self.pods.put(raw) if raw["spec"].get("nodeName") == self.node_name else Pod.parse(raw)
