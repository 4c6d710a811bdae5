"""A stand-in node under DRA. The test plays the scheduler and the kubelet."""

import json

import grpc

from hami_plugin.kube.kubelet import sockets
from hami_plugin.kube.kubelet.stubs import dra_pb2, dra_pb2_grpc, pluginregistration_pb2, pluginregistration_pb2_grpc
from hami_plugin.simulation.stage import wait_for
from tests.support.claims import claim, claiming_pod
from tests.support.stage import UNHURRIED, Scene, patched

IMPATIENT = patched(
    "from hami_plugin.kube.kubelet import dra_service",
    "from hami_plugin.frontends.dra import front_end, waker",
    "dra_service._PREPARE_SECONDS = 0.6",
    "front_end._LOOK_SECONDS = waker._SETTLING_SECONDS = 0.1",
)


def booked(device, request="it", **consumed):
    return {"request": request, "device": device, "consumedCapacity": {k: str(v) for k, v in consumed.items()}}


class DraScene(Scene):
    def __init__(self, profile, driver):
        super().__init__(profile)
        self.driver = driver
        self.registry = self.kubelet.folder / "plugins_registry"
        self.registry.mkdir()
        self.specs = self.host_root / "var/run/cdi"
        self.arguments += ["--scheduler=dra", self.limiters, UNHURRIED]

    def sockets(self):
        found = [each for each in sockets.others(self.registry) if each.live and each.is_ours_for(self.driver)]
        return [self.registry / each.name for each in sorted(found, key=lambda each: each.instance)]

    def serve(self, *arguments, launcher=IMPATIENT):
        count = len(self.sockets())
        daemon = self.start(*arguments, ready=False, launcher=launcher)
        wait_for(lambda: len(self.sockets()) > count, "the socket")
        wait_for(lambda: self.register() or daemon.get("/readyz")[0] == 200, "the daemon", every=0.1)
        return daemon

    def register(self, **status):
        for each in sockets.others(self.registry):
            if each.live and each.tag:
                with grpc.insecure_channel(f"unix:{self.registry / each.name}") as channel:
                    message = pluginregistration_pb2.RegistrationStatus(**status or {"plugin_registered": True})
                    pluginregistration_pb2_grpc.RegistrationStub(channel).NotifyRegistrationStatus(message)

    def published(self):
        slices = self.api.objects["resourceslices"].values()
        return {
            d["name"]: d for each in slices if each["spec"]["driver"] == self.driver for d in each["spec"]["devices"]
        }

    def book(self, name, *results, containers=(), init=(), parameters=None, requests=()):
        """Writes an allocated claim, and its pod."""
        bound = self.bind(claiming_pod(name, *containers, init=init))
        (self.kubelet.folder / "pods" / bound.uid).mkdir(parents=True)
        devices = {"results": [{"driver": self.driver, "pool": "node-1", **each} for each in results]}
        devices |= {"config": [{"opaque": {"driver": self.driver, "parameters": parameters}}]} if parameters else {}
        status = {
            "allocation": {"devices": devices},
            "reservedFor": [{"resource": "pods", "name": name, "uid": bound.uid}],
        }
        return self.api.put("resourceclaims", claim(name, *requests) | {"status": status})

    def call(self, verb, name, uid=None):
        uid = uid or self.api.objects["resourceclaims"][name]["metadata"]["uid"]
        message = getattr(dra_pb2, f"Node{verb}ResourcesRequest")(
            claims=[{"namespace": "default", "name": name, "uid": uid}]
        )
        with grpc.insecure_channel(f"unix:{self.sockets()[-1]}") as channel:
            return getattr(dra_pb2_grpc.DRAPluginStub(channel), f"Node{verb}Resources")(message).claims[uid]

    def prepare(self, name, *results, **more):
        if results:
            self.book(name, *results, **more)
        return self.call("Prepare", name)

    def environment(self, answer, request=None):
        """What a runtime would give a container that names this request, or the whole claim."""
        assert not answer.error, answer.error
        specs = [json.loads(file.read_text()) for file in self.specs.glob("*.json")]
        known = {f"{spec['kind']}={each['name']}": each["containerEdits"] for spec in specs for each in spec["devices"]}
        ids = [i for each in answer.devices if request in (None, *each.request_names) for i in each.cdi_device_ids]
        return dict(line.split("=", 1) for each in ids for line in known[each]["env"])

    def served(self, name, *results, **more):
        return self.environment(self.prepare(name, *results, **more))
