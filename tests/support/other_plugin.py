"""Someone else's device plugin: a fixed list that registers once, as upstream's do."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from hami_plugin.kube.kubelet.stubs import deviceplugin_pb2 as messages
from hami_plugin.kube.kubelet.stubs import deviceplugin_pb2_grpc as services


class OtherPlugin(services.DevicePluginServicer):
    def __init__(self, folder, socket, resource, ids, on_allocate=lambda: None):
        self.ids, self.on_allocate, self.streams = ids, on_allocate, 0
        self.stopped = threading.Event()
        self.server = grpc.server(ThreadPoolExecutor(4))
        services.add_DevicePluginServicer_to_server(self, self.server)
        self.server.add_insecure_port(f"unix:{folder}/{socket}")
        self.server.start()
        with grpc.insecure_channel(f"unix:{folder}/kubelet.sock") as channel:
            request = messages.RegisterRequest(version="v1beta1", endpoint=socket, resource_name=resource)
            services.RegistrationStub(channel).Register(request, timeout=10, wait_for_ready=True)

    def GetDevicePluginOptions(self, request, context):
        return messages.DevicePluginOptions()

    def ListAndWatch(self, request, context):
        self.streams += 1
        yield messages.ListAndWatchResponse(devices=[messages.Device(ID=each, health="Healthy") for each in self.ids])
        self.stopped.wait()

    def Allocate(self, request, context):
        self.on_allocate()
        return messages.AllocateResponse(container_responses=[{"envs": {"SERVED_BY": "other"}}])

    def close(self):
        self.server.stop(None)
        self.stopped.set()
        self.server.wait_for_termination(5)
