"""A stand-in API server with one node: just the calls that the daemon makes, over real HTTP."""

import copy
import json
import socket
import threading
import uuid
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, parse_qs, urlsplit

from hami_plugin.model.pods import Json

_KINDS = ("nodes", "pods", "resourceclaims", "resourceslices", "leases")


def merge(target: Json, patch: Json) -> None:
    """Applies a merge patch in place. Conditions are merged by type, as in a strategic patch."""
    for key, value in patch.items():
        if value is None:
            target.pop(key, None)
        elif isinstance(value, dict):
            merge(target.setdefault(key, {}), value)
        elif key == "conditions":
            by_type = {condition["type"]: condition for condition in (*target.get(key, ()), *value)}
            target[key] = [condition for condition in by_type.values() if "$patch" not in condition]
        else:
            target[key] = value


def _as_merge_patch(item: Json, operations: list[Json]) -> Json | None:
    """Converts a JSON patch on keys of objects to a merge patch. Returns None when one of its tests fails."""
    patch: Json = {}
    for operation in operations:
        *parents, key = (part.replace("~1", "/").replace("~0", "~") for part in operation["path"].split("/")[1:])
        actual = item
        changed = patch
        for parent in parents:
            actual = actual.get(parent, {})
            changed = changed.setdefault(parent, {})
        if operation["op"] != "test":
            changed[key] = operation.get("value")
        elif (actual.get(key) or None) != operation["value"]:
            return None
    return patch


class Objects:
    """The stored objects and their history."""

    def __init__(self, node_name: str) -> None:
        self.node_name = node_name
        self.objects: dict[str, dict[str, Json]] = {kind: {} for kind in _KINDS}
        self.minor_version = "35"
        self.dropped_fields: tuple[str, ...] = ()  # of a slice's devices, as by a server whose gates are off
        self.events: list[Json] = []
        self.budgets: dict[str, str] = {}  # by pod name: the PodDisruptionBudget that forbids its eviction
        self.changes: list[tuple[str, str, Json]] = []
        self.lock = threading.Condition()
        self.put("nodes", {"metadata": {"name": node_name, "annotations": {}, "labels": {}}, "spec": {}, "status": {}})

    @property
    def node(self) -> Json:
        return self.objects["nodes"][self.node_name]

    def put(self, kind: str, item: Json, change: str = "MODIFIED") -> Json:
        with self.lock:
            item = copy.deepcopy(item)
            item["metadata"].setdefault("uid", str(uuid.uuid4()))
            item["metadata"]["resourceVersion"] = str(len(self.changes) + 1)
            others = {name: other for name, other in self.objects[kind].items() if name != item["metadata"]["name"]}
            self.objects[kind] = others if change == "DELETED" else others | {item["metadata"]["name"]: item}
            self.changes.append((kind, change, item))
            self.lock.notify_all()
            return item

    def patch(self, kind: str, name: str, patch: Json) -> Json:
        with self.lock:
            item = copy.deepcopy(self.objects[kind][name])
            merge(item, patch)
            return self.put(kind, item)

    def answer(self, method: str, url: SplitResult, body: Any) -> tuple[int, Json]:
        if url.path == "/version":
            return 200, {"major": "1", "minor": self.minor_version}
        kind, name = _subject(url)
        if kind == "resourceslices" and (method == "POST" or (method == "PUT" and name in self.objects[kind])):
            for device in body["spec"]["devices"]:
                merge(device, dict.fromkeys(self.dropped_fields))
            return 201, body if "dryRun" in url.query else self.put(kind, body)
        if kind == "leases" and method == "POST":
            exists = body["metadata"]["name"] in self.objects[kind]
            return (409, {"message": "it already exists"}) if exists else (201, self.put(kind, body))
        if kind == "selfsubjectaccessreviews":
            return 201, {"status": {"allowed": True}}
        if kind == "events" and method != "GET":
            self.events.append(body)
            return 201, body
        if not name:
            return 200, {
                "metadata": {"resourceVersion": str(len(self.changes))},
                "items": [*self.objects.get(kind, {}).values()],
            }
        if not (item := self.objects[kind].get(name)):
            return 404, {"message": f"{name} not found"}
        if url.path.endswith("/eviction"):
            return self._evict(item, body["deleteOptions"]["preconditions"]["uid"])
        if method == "DELETE":
            return 200, self.put(kind, item, "DELETED")
        if isinstance(body, list) and (body := _as_merge_patch(item, body)) is None:
            return 422, {"message": "the server rejected our request due to an error in our request"}
        given = body.get("metadata", {})
        actual = item["metadata"]
        if any(given.get(key, actual[key]) != actual[key] for key in ("uid", "resourceVersion")):
            return 409, {"message": "the object has been modified"}
        return 200, self.patch(kind, name, body) if method == "PATCH" and "dryRun" not in url.query else item

    def _evict(self, pod: Json, uid: str) -> tuple[int, Json]:
        """Marks a pod as terminating. It stays until it is deleted, as a kubelet would do."""
        name = pod["metadata"]["name"]
        if name in self.budgets:
            cause = {"reason": "DisruptionBudget", "message": f"The disruption budget {self.budgets[name]} is used up"}
            return 429, {"message": "Cannot evict pod", "details": {"causes": [cause]}}
        if uid != pod["metadata"]["uid"]:
            return 409, {"message": "the UID in the precondition does not match"}
        self.patch("pods", name, {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}})
        return 201, {"status": "Success"}


def _subject(url: SplitResult) -> tuple[str, str]:
    parts = url.path.partition("/v1/")[2].split("/")
    kind, name = [*(parts[2:] if parts[0] == "namespaces" else parts), ""][:2]
    return kind, name


class ApiServer(Objects):
    """Serves the objects, with switches that make it misbehave."""

    def __init__(self, node_name: str) -> None:
        super().__init__(node_name)
        self.requests: list[tuple[str, str]] = []
        self.intercept: Callable[[str, str, str], int | None] = lambda method, path, token: None
        self.watches_stalled = False
        self.oldest_version = 0  # watches from before it get a 410
        self.closed = False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *arguments: _Handler(self, *arguments))
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def write_kubeconfig(self, path: Path, token: str = "stand-in") -> None:
        config = {
            "current-context": "it",
            "clusters": [{"name": "it", "cluster": {"server": f"http://127.0.0.1:{self._server.server_port}"}}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        }
        path.write_text(json.dumps(config))

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self.lock.notify_all()
        self._server.socket.shutdown(socket.SHUT_RDWR)  # which wakes its loop
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    """One connection."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, api: ApiServer, *arguments: Any) -> None:
        self._api = api
        try:
            super().__init__(*arguments)
        except OSError:
            return  # the daemon went away

    def log_message(self, format: str, *arguments: Any) -> None:
        return

    def _serve(self) -> None:
        api = self._api
        url = urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length") or 0)) or "{}")
        query = parse_qs(url.query)
        api.requests.append((self.command, self.path))
        if status := api.intercept(self.command, self.path, self.headers.get("Authorization", "")):
            self._reply(status, {"message": "intercepted"})
        elif "watch" in query:
            self._watch(_subject(url)[0], int(query["resourceVersion"][0]))
        else:
            with api.lock:
                answer = api.answer(self.command, url, body)
            self._reply(*answer)

    do_GET = do_PATCH = do_POST = do_PUT = do_DELETE = _serve

    def _reply(self, status: int, body: Json) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _watch(self, kind: str, version: int) -> None:
        api = self._api
        self.close_connection = True
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        while not api.closed:
            with api.lock:
                if api.watches_stalled or version == len(api.changes):
                    api.lock.wait(0.1)
                    continue
                expired = version < api.oldest_version
                events = [{"type": change, "object": item} for of, change, item in api.changes[version:] if of == kind]
                version = len(api.changes)
            for event in [{"type": "ERROR", "object": {"code": 410, "message": "too old"}}] if expired else events:
                line = json.dumps(event).encode() + b"\n"
                self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
