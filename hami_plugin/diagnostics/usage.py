"""Fetches what the daemons say of use per container."""

import json
import urllib.request
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

from hami_plugin.errors import ApiError, ConfigError, ParseError
from hami_plugin.kube.api import Api
from hami_plugin.model.pods import Json
from hami_plugin.model.usage import NodeUsage
from hami_plugin.text import printable

_DAEMONS = "hami-plugin.io/component=daemon"
_LISTEN = "HAMI_PLUGIN_LISTEN"
_AT_ONCE = 16
_SECONDS = 10


def checked(raw: object, source: str) -> Json:
    """Validates one node's usage, and returns it without the fields that this release does not know."""
    try:
        return NodeUsage.model_validate(raw).model_dump()
    except ValueError:
        raise ParseError(f"{source} is neither a daemon's /usage nor the output of `top -o json`") from None


def from_url(address: str) -> Json:
    url = f"{address if '://' in address else f'http://{address}'}".rstrip("/") + "/usage"
    try:
        with urllib.request.urlopen(url, timeout=_SECONDS) as response:
            return checked(json.load(response), url)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{url} did not answer ({printable(error, 200)}); check the daemon's --listen") from None


def _is_privileged(pod: Json) -> bool:
    """Any tenant can put the label on a pod, and must not get to speak for the node."""
    return bool((pod["spec"]["containers"][0].get("securityContext") or {}).get("privileged"))


def _proxy_path(pod: Json) -> str:
    variables = {each["name"]: each.get("value", "") for each in pod["spec"]["containers"][0].get("env") or ()}
    port = quote(variables.get(_LISTEN, ":9396").rpartition(":")[2], safe="")
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}:{port}/proxy/usage"


def daemon_pods(api: Api, node: str = "") -> dict[str, Json]:
    """Returns the daemon's pod on every node, or on one. A pod that is ending counts only where there is no other."""
    fields = "status.phase=Running" + (f",spec.nodeName={node}" if node else "")
    running = api.pages("/api/v1/pods", labelSelector=_DAEMONS, fieldSelector=fields)
    ending_first = sorted(running, key=lambda pod: "deletionTimestamp" not in pod["metadata"])
    return {pod["spec"]["nodeName"]: pod for pod in ending_first if _is_privileged(pod)}


def from_cluster(api: Api, nodes: Collection[str] | None) -> tuple[list[Json], list[str]]:
    """Through the API server's proxy. Also returns why some nodes are missing."""
    paths = {node: _proxy_path(pod) for node, pod in daemon_pods(api).items() if nodes is None or node in nodes}
    if not paths:
        raise ConfigError(f"no pod with the label {_DAEMONS} runs there; install or upgrade the chart, or pass --url")

    def ask(node: str) -> Json | str:
        try:
            return checked(api.request("GET", paths[node], timeout=_SECONDS), f"the answer of {node}")
        except (ApiError, ParseError) as error:
            return f"{node}: {error}"

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        answers = list(threads.map(ask, paths))
    return [each for each in answers if not isinstance(each, str)], [each for each in answers if isinstance(each, str)]


def by_namespace(nodes: Iterable[Json]) -> list[Json]:
    """Sums the containers of each namespace, largest holder first.

    A total is null unless every container has its figure, since a partial sum would pass for the whole.
    """
    grouped: dict[str, list[Json]] = {}
    for node in nodes:
        for container in node["containers"]:
            grouped.setdefault(container["namespace"], []).append(container)

    def total(containers: list[Json], key: str) -> float | None:
        figures = [container[key] for container in containers]
        return None if None in figures else round(sum(figures), 4)

    totals: list[Json] = [
        {
            "namespace": namespace,
            "pods": len({container["pod"] for container in containers}),
            "devices": total(containers, "device_fraction"),
            "memory_bytes": total(containers, "memory_bytes"),
            "memory_used_bytes": total(containers, "memory_used_bytes"),
        }
        for namespace, containers in grouped.items()
    ]
    return sorted(totals, key=lambda entry: (-(entry["devices"] or 0), entry["namespace"]))
