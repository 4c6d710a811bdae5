"""The floor: a bare grpcio plugin with a fixed list. With --release it also frees the node lock in Allocate."""

import asyncio
import os
import sys

import grpc

from hami_plugin.kube.kubelet.stubs import deviceplugin_pb2 as messages
from hami_plugin.kube.kubelet.stubs import deviceplugin_pb2_grpc as services

FOLDER = "/var/lib/kubelet/device-plugins"


class Floor(services.DevicePluginServicer):
    def __init__(self, api):
        self.api = api

    async def GetDevicePluginOptions(self, request, context):
        return messages.DevicePluginOptions()

    async def ListAndWatch(self, request, context):
        yield messages.ListAndWatchResponse(
            devices=[messages.Device(ID=f"id-{i}", health="Healthy") for i in range(80)]
        )
        await asyncio.Event().wait()

    async def Allocate(self, request, context):
        if self.api:
            patch = {"metadata": {"annotations": {"hami.io/mutex.lock": None}}}
            self.api.request("PATCH", f"/api/v1/nodes/{os.environ['NODE_NAME']}", patch)
        return messages.AllocateResponse(container_responses=[{}])


async def main():
    api = None
    if "--release" in sys.argv:
        from hami_plugin.kube.api import Api

        api = Api(os.environ["KUBECONFIG"])
        api.request("GET", "/version")
    server = grpc.aio.server()
    services.add_DevicePluginServicer_to_server(Floor(api), server)
    server.add_insecure_port(f"unix:{FOLDER}/floor.sock")
    await server.start()
    async with grpc.aio.insecure_channel(f"unix:{FOLDER}/kubelet.sock") as channel:
        request = messages.RegisterRequest(version="v1beta1", endpoint="floor.sock", resource_name="nvidia.com/gpu")
        await services.RegistrationStub(channel).Register(request)
    await server.wait_for_termination()


asyncio.run(main())
