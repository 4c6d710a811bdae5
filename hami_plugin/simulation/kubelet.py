"""A stand-in kubelet that speaks real gRPC: registration, admission, pod resources and the checkpoint."""

import base64
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from hami_plugin.host.files import write_atomically
from hami_plugin.kube.kubelet.checkpoint import FILE_NAME
from hami_plugin.kube.kubelet.stubs import deviceplugin_pb2 as plugin
from hami_plugin.kube.kubelet.stubs import deviceplugin_pb2_grpc as plugin_services
from hami_plugin.kube.kubelet.stubs import podresources_pb2 as resources
from hami_plugin.kube.kubelet.stubs import podresources_pb2_grpc as resource_services
from hami_plugin.model.pods import Container, Pod, Role


class Served(NamedTuple):
    """One answered Allocate call."""

    pod: Pod
    container: Container
    resource: str
    ids: list[str]
    response: plugin.ContainerAllocateResponse


class Rejected(Exception):
    """The pod fails admission, with this in its status."""


class Connection(NamedTuple):
    """One registered plugin."""

    endpoint: str
    channel: grpc.Channel
    stub: Any
    steers: bool


class Kubelet:
    """Admits pods when it is told to. Methods in CamelCase are the API's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plugins = folder / "device-plugins"
        self.pods: dict[str, Pod] = {}  # by uid: the pods that it has taken up
        self.served: list[Served] = []
        self.devices: dict[str, list[plugin.Device]] = {}
        self.connections: dict[str, Connection] = {}
        self.registrations: list[str] = []
        self.unread: set[str] = set()  # registered, with the first list still to come
        self.throttled_calls = 0
        self._lock = threading.RLock()
        self._channels: list[grpc.Channel] = []
        self.start()

    def start(self, pod_resources: bool = True) -> None:
        self.plugins.mkdir(parents=True, exist_ok=True)
        (self.folder / "pod-resources").mkdir(exist_ok=True)
        for socket in self.plugins.glob("*.sock"):
            socket.unlink(missing_ok=True)
        self._server = grpc.server(ThreadPoolExecutor(4))
        plugin_services.add_RegistrationServicer_to_server(self, self._server)
        resource_services.add_PodResourcesListerServicer_to_server(self, self._server)
        if pod_resources:
            self._server.add_insecure_port(f"unix:{self.folder}/pod-resources/kubelet.sock")
        self._server.add_insecure_port(f"unix:{self.plugins}/kubelet.sock")
        self._server.start()

    def stop(self) -> None:
        self._server.stop(None).wait()
        self.end_streams()

    def end_streams(self) -> None:
        with self._lock:
            channels = self._channels
            self._channels = []
            self.connections = {}
        for channel in channels:
            channel.close()

    def healthy(self, resource: str) -> list[str]:
        devices = self.devices.get(resource, []) if resource in self.connections else []
        return [device.ID for device in devices if device.health == "Healthy"]

    def Register(self, request: plugin.RegisterRequest, context: Any) -> plugin.Empty:
        channel = grpc.insecure_channel(f"unix:{self.plugins / request.endpoint}")
        stub = plugin_services.DevicePluginStub(channel)
        steers = stub.GetDevicePluginOptions(plugin.Empty(), timeout=10).get_preferred_allocation_available
        connection = Connection(request.endpoint, channel, stub, steers)
        with self._lock:
            self._channels.append(channel)
            self.devices[request.resource_name] = []
            self.connections[request.resource_name] = connection
            self.unread.add(request.resource_name)
            self.registrations.append(request.resource_name)
        threading.Thread(target=self._read_devices, args=(request.resource_name, connection), daemon=True).start()
        return plugin.Empty()

    def _read_devices(self, resource: str, connection: Connection) -> None:
        with contextlib.suppress(grpc.RpcError, ValueError):
            for message in connection.stub.ListAndWatch(plugin.Empty()):
                with self._lock:
                    self.devices[resource] = list(message.devices)
                    self.unread.discard(resource)
                    self.write_checkpoint()
        # As in a real kubelet, the end of any stream disconnects whoever registered last.
        with self._lock:
            self.unread.discard(resource)
            latest = self.connections.pop(resource, None) if connection.channel in self._channels else None
            self._channels = [channel for channel in self._channels if not latest or channel is not latest.channel]
        if latest:
            latest.channel.close()

    def List(self, request: object, context: Any) -> resources.ListPodResourcesResponse:
        if self.throttled_calls:
            self.throttled_calls -= 1
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
        response = resources.ListPodResourcesResponse()
        for pod in list(self.pods.values()):
            entry = response.pod_resources.add(name=pod.name, namespace=pod.namespace)
            for container in pod.containers:
                if container.role is Role.INIT:
                    continue
                devices = entry.containers.add(name=container.name).devices
                for call in self.served:
                    if (call.pod.uid, call.container.name) == (pod.uid, container.name):
                        devices.add(resource_name=call.resource, device_ids=call.ids)
        return response

    def GetAllocatableResources(self, request: object, context: Any) -> resources.AllocatableResourcesResponse:
        response = resources.AllocatableResourcesResponse()
        for resource in list(self.connections):
            response.devices.add(resource_name=resource, device_ids=self.healthy(resource))
        return response

    def Get(self, request: object, context: Any) -> None:
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "disabled, as before Kubernetes 1.34")

    def allocate(self, pod: Pod, container: Container, resource: str) -> Served:
        """Picks ids and calls the plugin as a kubelet does, reusing an init container's ids. Raises Rejected."""
        self.pods[pod.uid] = pod
        count = container.limits[resource]
        same = [call for call in self.served if call.resource == resource]
        init_calls = [call for call in same if call.pod.uid == pod.uid and call.container.role is Role.INIT]
        reusable = {unit_id for call in init_calls for unit_id in call.ids}
        ids = sorted(reusable - {i for call in same if call.container.role is not Role.INIT for i in call.ids})[:count]
        taken = {i for call in same for i in call.ids}
        free = [i for i in self.healthy(resource) if i not in taken]
        if resource not in self.connections or len(ids) + len(free) < count:
            raise Rejected(f"Requested: {count}, Available: {len(free)} of {resource}")
        connection = self.connections[resource]
        try:
            if len(ids) < count and connection.steers:
                question = plugin.PreferredAllocationRequest()
                question.container_requests.add(
                    available_deviceIDs=ids + free, must_include_deviceIDs=ids, allocation_size=count
                )
                preference = connection.stub.GetPreferredAllocation(question, timeout=60)
                preferred = preference.container_responses[0].deviceIDs
                free.sort(key=lambda device_id: device_id not in preferred)
            ids = (ids + free)[:count]
            request = plugin.AllocateRequest(container_requests=[plugin.ContainerAllocateRequest(devices_ids=ids)])
            response = connection.stub.Allocate(request, timeout=60).container_responses[0]
            served = Served(pod, container, resource, ids, response)
        except grpc.RpcError as error:
            raise Rejected(error.details()) from None
        self.served = [*self.served, served]
        self.write_checkpoint()
        return served

    def pre_start(self, served: Served) -> None:
        """Asks the plugin whether a container may start, as before call of its starts. Raises Rejected."""
        try:
            request = plugin.PreStartContainerRequest(devices_ids=served.ids)
            self.connections[served.resource].stub.PreStartContainer(request, timeout=30)
        except grpc.RpcError as error:
            raise Rejected(error.details()) from None

    def release(self, uid: str) -> None:
        self.pods.pop(uid, None)
        with contextlib.suppress(FileNotFoundError):
            (self.folder / "pods" / uid).rmdir()
        self.served = [call for call in self.served if call.pod.uid != uid]

    def write_checkpoint(self) -> None:
        with self._lock:
            entries = [
                {
                    "PodUID": call.pod.uid,
                    "ContainerName": call.container.name,
                    "ResourceName": call.resource,
                    "DeviceIDs": {"-1": call.ids},
                    "AllocResp": base64.b64encode(call.response.SerializeToString()).decode(),
                }
                for call in self.served
            ]
            data = {"PodDeviceEntries": entries, "RegisteredDevices": {name: [] for name in self.devices}}
            with contextlib.suppress(OSError):
                write_atomically(self.plugins / FILE_NAME, json.dumps({"Data": data}).encode())
