"""The one adapter over the `kubernetes` client: raw JSON, with deadlines and 401s handled here.

The client is imported where it is first used, in a worker thread. Loading it takes longer than all the rest of a start,
registration does not need it, and pods that arrive before registration fail.
"""

import asyncio
import contextlib
import functools
import json
import os
import ssl
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from hami_plugin import __version__, metrics
from hami_plugin.errors import ApiError, SilentWatch
from hami_plugin.pods import Json
from hami_plugin.text import integer, printable

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
RESOURCES = "/apis/resource.k8s.io/v1"
SLICES = f"{RESOURCES}/resourceslices"
CONNECT_SECONDS = 4.0
READ_SECONDS = 10.0
WRITE_SECONDS = 35.0  # an admission webhook may take 30, and the API server gives up just before this
_LONGEST_RETRY_AFTER = 60
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
Body = Json | list[Json] | None


def node_path(name: str) -> str:
    return f"/api/v1/nodes/{quote(name, safe='')}"


def pod_path(key: str) -> str:
    namespace, _, name = key.partition("/")
    return f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(name, safe='')}"


def claim_path(key: str) -> str:
    namespace, _, name = key.partition("/")
    return f"{RESOURCES}/namespaces/{quote(namespace, safe='')}/resourceclaims/{quote(name, safe='')}"


def _traffic(method: str, path: str) -> tuple[str, str]:
    """What a Retry-After applies to. A limit on Events must not hold back the writes that pods wait for."""
    parts = path.partition("?")[0].replace(RESOURCES, "/api/v1").split("/")
    return method, "".join(parts[5:6] if parts[3:4] == ["namespaces"] else parts[3:4])


def tls_context(verify: bool) -> ssl.SSLContext:
    """Checks chain and host name, without the strict profile that Python 3.13 turns on and old cluster CAs fail."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags = (context.verify_flags | ssl.VERIFY_X509_PARTIAL_CHAIN) & ~ssl.VERIFY_X509_STRICT
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


class Api:
    """Requests to the API server, blocking or from the event loop. Every failure is an ApiError."""

    def __init__(self, kubeconfig: str = "", context: str | None = None) -> None:
        self._kubeconfig = kubeconfig
        self._context = context
        self._client: Any = None
        self._connecting = threading.Lock()
        self._threads = ThreadPoolExecutor(16, "api")
        self._not_before: dict[tuple[str, str], float] = {}

    def default_namespace(self) -> str:
        """The context's, as kubectl takes it."""
        from kubernetes.config import list_kube_config_contexts

        self._connect()
        if not self._kubeconfig:
            return "default"
        contexts, current = list_kube_config_contexts(self._kubeconfig)
        chosen = next((each for each in contexts if each["name"] == self._context), current)
        return str(chosen["context"].get("namespace") or "default")

    def _connect(self) -> Any:
        with self._connecting:
            if self._client is None:
                from kubernetes.client import ApiClient, Configuration

                settings = Configuration()
                try:
                    self._load_credentials(settings)
                except Exception as error:  # the loader raises whatever a broken file makes it
                    source = self._kubeconfig or "the pod's service account"
                    cause = printable(error, 200)
                    raise ApiError(f"no credentials from {source} ({cause}); set --kubeconfig") from None
                settings.retries = False
                settings.keep_alive = True
                settings.connection_pool_maxsize = 18
                self._client = ApiClient(settings)
                context = tls_context(settings.verify_ssl)
                if settings.verify_ssl and not settings.ssl_ca_cert and not settings.host.startswith("http:"):
                    context.load_default_certs()
                self._client.rest_client.pool_manager.connection_pool_kw["ssl_context"] = context
            return self._client

    def _load_credentials(self, settings: Any) -> None:
        from kubernetes.config import load_kube_config

        if self._kubeconfig:
            load_kube_config(self._kubeconfig, self._context, settings, persist_config=False)
            return

        # The client's own loader keeps a rotated token for a minute.
        def read_token(settings: Any) -> None:
            settings.api_key["BearerToken"] = "Bearer " + (SERVICE_ACCOUNT / "token").read_text().strip()

        read_token(settings)
        host = os.environ["KUBERNETES_SERVICE_HOST"]
        port = os.environ["KUBERNETES_SERVICE_PORT"]
        settings.host = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        settings.ssl_ca_cert = str(SERVICE_ACCOUNT / "ca.crt")
        settings.refresh_api_key_hook = read_token

    @contextlib.contextmanager
    def _open(self, method: str, path: str, body: Body, kind: str, timeout: float) -> Iterator[Any]:
        self._connect()  # first, since two threads that import one package at once can deadlock
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        for last_try in (False, True):
            client = self._connect()
            headers = {
                "Accept": "application/json, */*",
                "Content-Type": kind,
                "User-Agent": f"hami-plugin/{__version__}",
            }
            status = 0
            try:
                headers |= {auth["key"]: auth["value"] for auth in client.configuration.auth_settings().values()}
                url = client.configuration.host + path
                with client.call_api(
                    method, url, headers, body, None, (min(timeout, CONNECT_SECONDS), timeout)
                ).response as response:
                    status = response.status
                    metrics.API_REQUESTS.labels(method, status).inc()
                    if status < 300:
                        yield response
                        return
                    if status == 429 or "Retry-After" in response.headers:
                        pause = min(integer(response.headers.get("Retry-After")) or 1, _LONGEST_RETRY_AFTER)
                        self._not_before[_traffic(method, path)] = time.monotonic() + pause
                    if status != 401 or last_try:
                        raise ApiError(f"{method} {path.partition('?')[0]}: {_complaint(response.data)}", status)
                self._client = None  # the credentials may have been rotated, so they are read again
            except (HTTPError, ApiException, OSError, ValueError) as error:
                if not status:
                    metrics.API_REQUESTS.labels(method, 0).inc()
                raise ApiError(f"the API server did not answer ({printable(error, 200)})") from None

    def _pause(self, method: str, path: str) -> float:
        """How long the API server has asked us to stay away."""
        return max(0, self._not_before.get(_traffic(method, path), 0) - time.monotonic())

    def request(self, method: str, path: str, body: Body = None, kind: str = "", timeout: float = 0) -> Json:
        time.sleep(self._pause(method, path))
        kind = kind or (MERGE_PATCH if method == "PATCH" else "application/json")
        timeout = timeout or (READ_SECONDS if method == "GET" else WRITE_SECONDS)
        with self._open(method, path, body, kind, timeout) as response:
            answer: Json = json.loads(response.data)
            return answer

    def text(self, path: str) -> str:
        with self._open("GET", path, None, "application/json", READ_SECONDS) as response:
            return str(response.data.decode(errors="replace"))

    async def call(self, method: str, path: str, body: Body = None, kind: str = "") -> Json:
        while pause := self._pause(method, path):
            await asyncio.sleep(pause)  # here, so that a caller who gives up ties up no thread
        request = functools.partial(self.request, method, path, body, kind)
        return await asyncio.get_running_loop().run_in_executor(self._threads, request)

    async def call_unless_absent(self, method: str, path: str, body: Body = None) -> Json | None:
        try:
            return await self.call(method, path, body)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def watch(self, path: str, silence: float) -> Iterator[Json]:
        """The events of one watch request. `silence` is the longest wait for the next."""
        time.sleep(self._pause("GET", path))
        with self._open("GET", path, None, "application/json", silence) as response:
            from urllib3.exceptions import ReadTimeoutError

            try:
                yield from (json.loads(line) for line in response if line.strip())
            except ReadTimeoutError:
                raise SilentWatch(f"no event for {silence:g} s") from None

    def pages(self, path: str, **query: str) -> Iterator[Json]:
        """Every item of a list, fetched a page at a time."""
        while True:
            page = self.request("GET", f"{path}?{urlencode({**query, 'limit': 500})}", timeout=60)
            yield from page.get("items") or ()
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token


def _complaint(body: bytes) -> str:
    try:
        return printable(json.loads(body)["message"], 400)
    except (ValueError, TypeError, KeyError):
        return printable(body, 200)
