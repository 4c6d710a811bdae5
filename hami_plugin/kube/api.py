"""The one adapter over the `kubernetes` client: raw JSON, with deadlines and 401s handled here."""

import asyncio
import contextlib
import functools
import ipaddress
import json
import logging
import os
import ssl
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlencode, urlsplit

from kubernetes.client import ApiClient, Configuration
from kubernetes.client.exceptions import ApiException
from kubernetes.client.rest import should_bypass_proxies
from urllib3 import HTTPHeaderDict
from urllib3.exceptions import HTTPError, ReadTimeoutError

from hami_plugin import __version__
from hami_plugin.errors import ApiError, ConfigError, SilentWatch
from hami_plugin.kube import kubeconfig
from hami_plugin.kube.credentials import Credentials, basic_authorization, log_in
from hami_plugin.model.pods import Json
from hami_plugin.telemetry import metrics
from hami_plugin.text import integer, printable

log = logging.getLogger(__name__)

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
RESOURCES = "/apis/resource.k8s.io/v1"
SLICES = f"{RESOURCES}/resourceslices"
CONNECT_SECONDS = 4.0
READ_SECONDS = 10.0
WRITE_SECONDS = 35.0  # an admission webhook may take 30, and the API server gives up just before this
_LONGEST_RETRY_AFTER = 60
_MOST_RETRIES = 10  # as in kubectl
_MOST_WAITING_SECONDS = 120
_NOTICEABLE_SECONDS = 5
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


def _throttle_key(method: str, path: str) -> tuple[str, str]:
    """Returns the verb and resource that a Retry-After applies to, so a limit on Events delays no other write."""
    parts = path.partition("?")[0].replace(RESOURCES, "/api/v1").split("/")
    return method, "".join(parts[5:6] if parts[3:4] == ["namespaces"] else parts[3:4])


def tls_context(verify: bool) -> ssl.SSLContext:
    """Returns a context that checks the chain and the host name.

    It leaves out the strict profile that Python 3.13 turns on, because old cluster CAs fail it.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags = (context.verify_flags | ssl.VERIFY_X509_PARTIAL_CHAIN) & ~ssl.VERIFY_X509_STRICT
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _in_cluster_context() -> kubeconfig.Context:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not host or not port:
        raise ConfigError("this program does not run in a pod, so it has no service account; set --kubeconfig")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    cluster = {"server": server, "certificate-authority": str(SERVICE_ACCOUNT / "ca.crt")}
    return kubeconfig.Context(
        cluster=kubeconfig.Cluster.model_validate(cluster),
        user=kubeconfig.User.model_validate({"tokenFile": str(SERVICE_ACCOUNT / "token")}),
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _proxy(cluster: kubeconfig.Cluster) -> SplitResult | None:
    """Returns the proxy that kubectl would use: `proxy-url` always, or else the one in the environment."""

    def variable(name: str) -> str:
        return os.environ.get(name.upper()) or os.environ.get(name, "")

    server = urlsplit(cluster.server)
    exempt = should_bypass_proxies(cluster.server, variable("no_proxy").replace("*.", "."))
    url = cluster.proxy_url
    if not url and not exempt and not _is_loopback(server.hostname or ""):
        url = variable(f"{server.scheme}_proxy")
    if not url:
        return None
    proxy = urlsplit(url if "://" in url else f"http://{url}")
    if proxy.scheme not in ("http", "https"):
        raise ConfigError(f"a {proxy.scheme} proxy is not supported; use an HTTP proxy")
    return proxy


def _new_client(cluster: kubeconfig.Cluster, credentials: Credentials) -> Any:
    settings = Configuration(host=cluster.server.rstrip("/"), proxy="", no_proxy="")
    if proxy := _proxy(cluster):
        settings.proxy = f"{proxy.scheme}://{proxy.netloc.rpartition('@')[2]}"
        if proxy.username:
            login = basic_authorization(unquote(proxy.username), unquote(proxy.password or ""))
            settings.proxy_headers = {"Proxy-Authorization": login}
    settings.verify_ssl = not cluster.insecure_skip_tls_verify
    settings.tls_server_name = cluster.tls_server_name
    settings.retries = False
    settings.keep_alive = True
    settings.connection_pool_maxsize = 18
    context = tls_context(settings.verify_ssl)
    if cluster.certificate_authority_data:
        settings.ca_cert_data = cluster.certificate_authority_data.decode("ascii", "ignore")
    elif cluster.certificate_authority:
        settings.ssl_ca_cert = cluster.certificate_authority
    elif settings.verify_ssl and not cluster.server.startswith("http:"):
        context.load_default_certs()
    credentials.add_certificate_to(context)
    client = ApiClient(settings)
    client.rest_client.pool_manager.connection_pool_kw["ssl_context"] = context
    return client


class _Throttled(ApiError):
    """The API server did not act on the request, and asks for it again later."""


class Api:
    """Sends requests to the API server, blocking or from the event loop. Every failure is an ApiError."""

    def __init__(self, kubeconfig: str = "", context: str | None = None) -> None:
        self._kubeconfig = kubeconfig
        self._context = context
        self._connection: tuple[Any, Credentials] | None = None
        self._connecting = threading.Lock()
        self._threads = ThreadPoolExecutor(16, "api")
        self._not_before: dict[tuple[str, str], float] = {}

    def default_namespace(self) -> str:
        """Returns the namespace of the kubeconfig's context, which kubectl would use."""
        with self._configuring():
            return self._load_context().namespace

    @contextlib.contextmanager
    def _configuring(self) -> Iterator[None]:
        """Turns a fault in the kubeconfig or the credentials into an ApiError that names their source."""
        try:
            yield
        except (ConfigError, OSError, ValueError) as error:
            source = self._kubeconfig or "the pod's service account"
            remedy = "" if isinstance(error, ConfigError) else "; repair it, or set --kubeconfig"
            raise ApiError(f"cannot connect with {source}: {printable(error, 1000)}{remedy}") from None

    def _load_context(self) -> kubeconfig.Context:
        """Reads the kubeconfig. The first context is kept, so that a `use-context` cannot move work in progress."""
        if not self._kubeconfig:
            return _in_cluster_context()
        context = kubeconfig.load(self._kubeconfig, self._context)
        self._context = context.name
        return context

    def _connect(self) -> tuple[Any, list[tuple[str, str]]]:
        """Returns the client and the headers that say who we are, after logging in if that is due."""
        with self._connecting, self._configuring():
            connection = self._connection
            if connection is None or connection[1].expires <= time.time():
                context = self._load_context()
                credentials = log_in(context.user, context.cluster)
                connection = self._connection = _new_client(context.cluster, credentials), credentials
            return connection[0], connection[1].headers()

    @contextlib.contextmanager
    def _open(self, method: str, path: str, body: Body, kind: str, timeout: float) -> Iterator[Any]:
        client, identity = self._connect()
        for last_try in (False, True):
            headers = HTTPHeaderDict(identity)
            agent = f"hami-plugin/{__version__}"
            headers.update({"Accept": "application/json, */*", "Content-Type": kind, "User-Agent": agent})
            status = 0
            try:
                url = client.configuration.host + path
                with client.call_api(
                    method, url, headers, body, None, (min(timeout, CONNECT_SECONDS), timeout)
                ).response as response:
                    status = response.status
                    metrics.API_REQUESTS.labels(method, status).inc()
                    if status < 300:
                        yield response
                        return
                    if status == 429 and (budget := _budget_message(response.data)):
                        raise ApiError(budget, status)  # about one pod, so it holds back no other request
                    throttled = status == 429 or "Retry-After" in response.headers
                    if throttled:
                        pause = min(integer(response.headers.get("Retry-After")) or 1, _LONGEST_RETRY_AFTER)
                        self._not_before[_throttle_key(method, path)] = time.monotonic() + pause
                    if status != 401 or last_try:
                        failure = _Throttled if throttled and (status == 429 or status >= 500) else ApiError
                        raise failure(f"{method} {path.partition('?')[0]}: {_error_message(response.data)}", status)
                self._connection = None  # the credentials may have been rotated, so they are read again
                client, identity = self._connect()
            except (HTTPError, ApiException, OSError, ValueError) as error:
                if not status:
                    metrics.API_REQUESTS.labels(method, 0).inc()
                raise ApiError(f"the API server did not answer ({printable(error, 200)})") from None

    def _pause(self, method: str, path: str) -> float:
        """Returns the seconds that are left of the API server's Retry-After for such a request."""
        return max(0, self._not_before.get(_throttle_key(method, path), 0) - time.monotonic())

    def _send(self, method: str, path: str, body: Body, kind: str, timeout: float) -> bytes:
        time.sleep(self._pause(method, path))
        with self._open(method, path, body, kind, timeout) as response:
            content: bytes = response.data
            return content

    def request(self, method: str, path: str, body: Body = None, kind: str = "", timeout: float = 0) -> Json:
        kind = kind or (MERGE_PATCH if method == "PATCH" else "application/json")
        timeout = timeout or (READ_SECONDS if method == "GET" else WRITE_SECONDS)
        content = self._send(method, path, body, kind, timeout)
        try:
            answer: Json = json.loads(content)
        except ValueError as error:
            raise ApiError(f"the API server did not answer ({printable(error, 200)})") from None
        return answer

    def text(self, path: str) -> str:
        return self._send("GET", path, None, "application/json", READ_SECONDS).decode(errors="replace")

    async def call(self, method: str, path: str, body: Body = None, kind: str = "") -> Json:
        """Sends a request from a worker thread, so that the event loop does not block."""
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
        """Yields the events of one watch request. Raises SilentWatch after `silence` seconds without one."""
        time.sleep(self._pause("GET", path))
        with self._open("GET", path, None, "application/json", silence) as response:
            try:
                yield from (json.loads(line) for line in response if line.strip())
            except ReadTimeoutError:
                raise SilentWatch(f"no event for {silence:g} s") from None

    def pages(self, path: str, **query: str) -> Iterator[Json]:
        """Yields every item of a list, which is fetched a page at a time."""
        while True:
            page = self.request("GET", f"{path}?{urlencode({**query, 'limit': 500})}", timeout=60)
            yield from page.get("items") or ()
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token


class CommandApi(Api):
    """Repeats a request that the API server was too busy for, as kubectl does. It is for commands that run once.

    The daemon does not use it, because each of its callers has its own deadline and its own way to try again.
    """

    def _send(self, method: str, path: str, body: Body, kind: str, timeout: float) -> bytes:
        waited = 0.0
        for _ in range(_MOST_RETRIES):
            try:
                return super()._send(method, path, body, kind, timeout)
            except _Throttled:
                pause = self._pause(method, path)
                waited += pause
                if waited > _MOST_WAITING_SECONDS:
                    raise
                if pause > _NOTICEABLE_SECONDS:
                    log.warning("the API server is busy; trying again in %.0f s", pause)
        return super()._send(method, path, body, kind, timeout)


def _budget_message(body: bytes) -> str | None:
    """Returns what a refused eviction says of the PodDisruptionBudget in its way, or None for any other answer."""
    try:
        causes = json.loads(body)["details"]["causes"]
        return next(printable(cause["message"], 400) for cause in causes if cause["reason"] == "DisruptionBudget")
    except (ValueError, TypeError, KeyError, StopIteration):
        return None


def _error_message(body: bytes) -> str:
    try:
        return printable(json.loads(body)["message"], 400)
    except (ValueError, TypeError, KeyError):
        return printable(body, 200)
