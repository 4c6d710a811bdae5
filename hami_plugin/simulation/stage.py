"""A node made of stand-ins, with the real daemon running on it as a process of its own."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from hami_plugin.errors import PluginError
from hami_plugin.model.pods import Json, Pod
from hami_plugin.simulation.api_server import ApiServer
from hami_plugin.simulation.kubelet import Kubelet, Rejected, Served
from hami_plugin.simulation.machine import Machine

T = TypeVar("T")
LAUNCHER = ("-m", "hami_plugin")


def wait_for(
    condition: Callable[[], T | None], what: str = "a condition", seconds: float = 30, every: float = 0.02
) -> T:
    """Polls until the condition returns something true, and returns that. Raises PluginError when time is up."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise PluginError(f"waited {seconds:g} s in vain for {what}")
        time.sleep(every)
    return result


def _free_address() -> str:
    """Returns a port on a loopback address of its own, where nothing else will take it before the daemon does."""
    with socket.create_server((socket.inet_ntoa(bytes([127, 1]) + os.urandom(2)), 0)) as probe:
        return "{}:{}".format(*probe.getsockname())


class DaemonProcess:
    """A running daemon, and its HTTP endpoints."""

    def __init__(self, arguments: Sequence[str], log: Path, launcher: Sequence[str] = LAUNCHER) -> None:
        self.log = log
        env = {name: value for name, value in os.environ.items() if not name.startswith("HAMI_PLUGIN_")}
        self.address = _free_address()
        self.process = self._launch(launcher, ["run", "--listen", self.address, *arguments], env)

    def _launch(self, launcher: Sequence[str], arguments: list[str], env: dict[str, str]) -> "subprocess.Popen[bytes]":
        with self.log.open("ab") as output:
            command = [sys.executable, *launcher, *arguments]
            return subprocess.Popen(command, stdout=output, stderr=output, stdin=subprocess.DEVNULL, env=env)

    def get(self, path: str) -> tuple[int, str]:
        try:
            with contextlib.closing(http.client.HTTPConnection(self.address, timeout=10)) as connection:
                connection.request("GET", path)
                response = connection.getresponse()
                return response.status, response.read().decode()
        except (OSError, http.client.HTTPException):
            return 0, ""

    def wait_until_ready(self) -> None:
        try:
            wait_for(lambda: self.process.poll() is not None or self.get("/readyz")[0] == 200, "the daemon", every=0.1)
        except PluginError:
            raise PluginError(f"the daemon is not ready: {self.get('/readyz')[1]}\n{self.log.read_text()}") from None
        if self.process.poll() is not None:
            raise PluginError(f"the daemon has exited: {self.log.read_text()}")

    def stop(self, kill: bool = False) -> None:
        (self.process.kill if kill else self.process.terminate)()
        self.process.wait(30)


class Stage:
    """A simulated machine, a stand-in kubelet and a stand-in API server."""

    def __init__(self, profile: str, node_name: str = "node-1") -> None:
        # Socket paths hold 107 bytes, and some systems' own temporary folders are deep.
        is_deep = len(tempfile.gettempdir()) > 20 and os.access("/tmp", os.W_OK)
        self.folder = Path(tempfile.mkdtemp(prefix="hami-", dir="/tmp" if is_deep else None))
        self.machine = Machine.create(self.folder / "machine", profile)
        self.api = ApiServer(node_name)
        self.kubelet = Kubelet(self.folder / "k")
        self.api.write_kubeconfig(self.folder / "kubeconfig")
        self.host_root = self.folder / "host"
        self.host_root.mkdir()
        self.daemons: list[DaemonProcess] = []
        self.arguments = [
            *(
                f"--node-name={node_name}",
                f"--kubeconfig={self.folder}/kubeconfig",
                f"--kubelet-dir={self.kubelet.folder}",
            ),
            *(f"--state-dir={self.folder}/state", f"--host-root={self.host_root}", f"--simulate={self.machine.folder}"),
            "--poll-interval=0.2",
        ]

    def start(self, *arguments: str, ready: bool = True, launcher: Sequence[str] = LAUNCHER) -> DaemonProcess:
        self.daemons.append(DaemonProcess([*self.arguments, *arguments], self.folder / "log", launcher))
        if ready:
            self.daemons[-1].wait_until_ready()
            wait_for(lambda: not self.kubelet.unread, "the kubelet to read the lists")
        return self.daemons[-1]

    def bind(self, pod: Json) -> Pod:
        return Pod.parse(self.api.put("pods", pod | {"spec": pod["spec"] | {"nodeName": self.api.node_name}}))

    def admit(self, pod: Pod) -> list[Served]:
        """Allocates a bound pod's devices and marks it as running, as a kubelet does. Raises Rejected."""
        wait_for(lambda: not self.kubelet.unread, "the kubelet to read the lists")
        self.kubelet.pods[pod.uid] = pod
        try:
            served = [
                self.kubelet.allocate(pod, container, resource)
                for container in pod.containers
                for resource, count in container.limits.items()
                if count and resource in self.kubelet.devices
            ]
        except Rejected:
            self.set_phase(pod, "Failed")
            raise
        (self.kubelet.folder / "pods" / pod.uid).mkdir(parents=True, exist_ok=True)
        self.set_phase(pod, "Running")
        return served

    def run(self, pod: Json) -> list[Served]:
        return self.admit(self.bind(pod))

    def add_process(self, pid: int, pod_name: str | None) -> None:
        """Adds a process to the host's /proc, in a pod's container `main`. Without a pod's name it is the host's."""
        cgroup = "/user.slice"
        if pod_name:
            uid = self.api.objects["pods"][pod_name]["metadata"]["uid"]
            cgroup = f"/kubepods/pod{uid}/{pid:064x}"
            status = {"name": "main", "containerID": f"containerd://{pid:064x}", "state": {"running": {}}}
            self.api.patch("pods", pod_name, {"status": {"containerStatuses": [status]}})
        folder = self.host_root / f"proc/{pid}"
        folder.mkdir(parents=True)
        (folder / "cgroup").write_text(f"0::{cgroup}\n")
        (folder / "stat").write_text(f"{pid} (python) S" + " 0" * 40)

    def set_phase(self, pod: Pod, phase: str) -> None:
        if phase != "Running":
            self.kubelet.release(pod.uid)
        ended = {"terminated": {"exitCode": 0}}
        inits = [{"name": container.name, "state": ended} for container in pod.containers if phase == "Running"]
        status = {"phase": phase, "startTime": "2026-01-01T00:00:00Z", "initContainerStatuses": inits}
        self.api.patch("pods", pod.name, {"status": status})

    def delete(self, name: str) -> None:
        pod = self.api.objects["pods"][name]
        self.kubelet.release(pod["metadata"]["uid"])
        self.api.put("pods", pod, "DELETED")

    def close(self) -> None:
        for daemon in self.daemons:
            daemon.stop(kill=True)
        self.kubelet.stop()
        self.api.close()
        shutil.rmtree(self.folder, ignore_errors=True)
