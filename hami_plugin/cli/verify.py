"""`hami-plugin verify`, also installed as `kubectl hami verify`."""

import argparse
import contextlib
import os
import signal
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

from hami_plugin.cli import fleet
from hami_plugin.cli.output import OUTPUT, alarming, paragraph, print_json, ranges, short_id, table
from hami_plugin.config import options
from hami_plugin.config.flags import Flags, Option, boolean, listed, text, whole
from hami_plugin.diagnostics.report import NodeReport
from hami_plugin.diagnostics.usage import daemon_pods
from hami_plugin.diagnostics.verify import evidence, health, manifests
from hami_plugin.diagnostics.verify.node import NodeVerification, node_row, verdict
from hami_plugin.diagnostics.verify.pods import Run
from hami_plugin.errors import ApiError, ConfigError
from hami_plugin.model.pods import Json
from hami_plugin.text import excerpt
from hami_plugin.vendors.registry import VENDORS

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RESULTS = {"ok": "ok", "failed": alarming("FAILED"), "skipped": alarming("not verified", "yellow")}
IMAGE: Option[tuple[str, ...]] = Option(
    "image",
    listed(text),
    (),
    "the image of the test pods, in place of the daemon's own; it needs glibc, sh and python3; can be repeated",
    repeatable=True,
    placeholder="[VENDOR=]IMAGE",
)
TIMEOUT = Option("timeout", whole(1, 3600), 120, "how long to wait for each test pod", placeholder="SECONDS")
PARALLEL = Option("parallel", whole(1, 64), 10, "how many nodes to verify at the same time")
RECORD: Option[Path | None] = Option(
    "record",
    options.folder,
    None,
    "save the results, logs, settings and the output of the vendors' tools in this folder",
    placeholder="DIR",
)
SCHEDULER_NAME = Option("scheduler-name", text, "", "the schedulerName of the test pods, if no webhook sets it")
RUNTIME_CLASS = Option("runtime-class", text, "", "the runtimeClassName of the test pods")
HOST_NETWORK = Option("host-network", boolean, False, "run the test pods on the node's own network")
NAMESPACE = replace(fleet.NAMESPACE, help="the namespace of the test pods; by default, the context's namespace")
OPTIONS = (
    *(fleet.SELECTOR, PARALLEL, IMAGE, TIMEOUT, RECORD, SCHEDULER_NAME, RUNTIME_CLASS, HOST_NETWORK),
    *(NAMESPACE, OUTPUT, options.KUBECONFIG, fleet.CONTEXT, options.CONFIG_FILE),
)
EXAMPLE = "verify gpu-7 --record report"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("nodes", metavar="NODE", nargs="*", help="the nodes to verify, unless -l selects them")


def main(flags: Flags, given: argparse.Namespace) -> int:
    if not given.nodes and not flags[fleet.SELECTOR]:
        raise ConfigError("name the nodes to verify, or select them with -l, as in `-l hami-plugin.io/enabled=true`")
    names = list(dict.fromkeys(given.nodes))
    is_single = len(given.nodes) == 1 and not flags[fleet.SELECTOR]
    verifier = _Verifier(flags, is_single)
    reports = fleet.read(flags, names).reports
    if not reports:
        raise ConfigError("no node matches the selector; `kubectl get nodes --show-labels` shows their labels")
    if record := flags[RECORD]:
        evidence.make_folder(record)
    results = verifier.verify_all(reports)
    if all("error" in result for result in results):
        raise ConfigError(results[0]["error"])
    summary = {key: all(result[key] for result in results) for key in ("passed", "complete")}
    if flags[OUTPUT] == "json":
        print_json(results[0] if is_single else {**summary, "nodes": results})
    else:
        wide = flags[OUTPUT] == "wide"
        print(_draw_node(results[0], wide) if is_single else _draw_fleet(results, wide))
    return int(not summary["passed"])


class _Verifier:
    """Verifies nodes as the flags say, each in a thread of its own."""

    def __init__(self, flags: Flags, is_single: bool) -> None:
        images = dict(image.rpartition("=")[::2] for image in flags[IMAGE])
        if unknown := images.keys() - {"", *VENDORS}:
            raise ConfigError(f"--image names no vendor {excerpt(min(unknown))}; choose from {', '.join(VENDORS)}")
        self._flags = flags
        self._is_single = is_single
        self._run = Run(fleet.connect(flags))
        self._settings = manifests.CanarySettings(
            namespace=flags[NAMESPACE] or self._run.api.default_namespace(),
            seconds=flags[TIMEOUT],
            images=images,
            scheduler_name=flags[SCHEDULER_NAME],
            runtime_class=flags[RUNTIME_CLASS],
            host_network=flags[HOST_NETWORK],
        )

    def verify_all(self, reports: Sequence[NodeReport]) -> list[Json]:
        """Returns the nodes' results in order, and prints a line of progress as each one ends."""
        with self._threads() as threads:
            futures = [threads.submit(self._verify, report) for report in reports]
            for done, future in enumerate(as_completed(futures), 1):
                if not self._is_single:
                    print(paragraph(f"[{done}/{len(futures)}] {_outcome(future.result())}"), file=sys.stderr)
        return [future.result() for future in futures]

    @contextlib.contextmanager
    def _threads(self) -> Iterator[ThreadPoolExecutor]:
        """Yields the threads. However the block ends, they get the time to remove their canaries."""
        threads = ThreadPoolExecutor(self._flags[PARALLEL])
        handlers = {number: signal.signal(number, signal.default_int_handler) for number in _ENDING_SIGNALS}
        try:
            yield threads
        finally:
            for number in _ENDING_SIGNALS:
                signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not leave the canaries behind
            self._run.interrupted.set()
            threads.shutdown(cancel_futures=True)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            if left := ", ".join(self._run.left_behind):
                print(f"{left} may be left; run `kubectl delete pods -A -l {manifests.LABEL}`", file=sys.stderr)

    def _verify(self, report: NodeReport) -> Json:
        """Returns one node's result. If it could not be verified at all, the result has an `error`."""
        flags = self._flags
        name = report.node.name
        scheduler = max((register.scheme.scheduler_name for register in report.registers), default="")
        try:
            daemon = daemon_pods(self._run.api, name).get(name)
            settings = self._settings._replace(
                sharing_scheduler=scheduler,
                daemon_image=daemon["spec"]["containers"][0]["image"] if daemon else "",
            )
            verification = NodeVerification(self._run, lambda: self._read(name), settings)
            result = verification.verify(daemon)
        except (ApiError, ConfigError) as error:
            return verdict(name, [node_row(health.not_verified(str(error)))]) | {"error": str(error)}
        if record := flags[RECORD]:
            folder = record if self._is_single else record / name
            for missing in evidence.save(folder, self._run.api, _kubectl(flags), result, daemon, verification.canaries):
                print(paragraph(f"Not recorded for {name}: {missing}"), file=sys.stderr)
        return result

    def _read(self, name: str) -> NodeReport:
        if reports := fleet.read(self._flags, [name]).reports:
            return reports[0]
        raise ConfigError(f"the labels of {name} no longer match the selector; verify it by its name")


def _kubectl(flags: Flags) -> list[str]:
    """Returns the kubectl command for this cluster. A $KUBECONFIG of several files is left for kubectl to read."""
    given = {"kubeconfig": flags[options.KUBECONFIG], "context": flags[fleet.CONTEXT]}
    extra = [f"--{name}={value}" for name, value in given.items() if value and value != os.environ.get("KUBECONFIG")]
    return ["kubectl", *extra]


def _outcome(result: Json) -> str:
    if not result["passed"]:
        return f"{result['node']} did not pass."
    if skipped := sum(row["status"] == "skipped" for row in result["checks"]):
        return f"{result['node']} passed, but {skipped} of its {len(result['checks'])} checks could not be made."
    return f"{result['node']} passed."


def _grouped(checks: Sequence[Json], shown: Collection[str] = tuple(_RESULTS)) -> list[list[object]]:
    """Returns the table's rows for the statuses in `shown`. Equal results of several devices share a row."""
    devices = {(row["vendor"], row["device"]): row["index"] for row in checks if row["index"] is not None}
    # A missing card keeps its last index, which the driver may have given to another.
    having = Counter((vendor, index) for (vendor, _), index in devices.items())
    groups: dict[tuple[str, str, str, str], dict[str, int]] = {}
    for row in sorted(checks, key=lambda row: row["vendor"]):
        if row["status"] in shown:
            group = groups.setdefault((row["vendor"], row["check"], row["status"], row["message"]), {})
            group |= {} if row["index"] is None else {row["device"]: row["index"]}
    rows: list[list[object]] = []
    for (vendor, check, status, message), group in groups.items():
        numbers = ranges(index for index in group.values() if having[vendor, index] == 1)
        ids = [short_id(device) for device, index in group.items() if having[vendor, index] > 1]
        rows.append([vendor, " ".join([numbers, *ids]).strip(), check, _RESULTS[status], message])
    return rows


def _remedies(checks: Sequence[Json]) -> list[str]:
    named = ((f"{row['vendor']} {row['check']}".strip(), row["remedy"]) for row in checks if row["remedy"])
    return [paragraph(f"remedy for {check}: {remedy}") for check, remedy in dict.fromkeys(named)]


def _draw_node(result: Json, wide: bool) -> str:
    checks = result["checks"]
    if wide:
        rows = (
            (row["resource"], row["device"], row["pod"], row["check"], _RESULTS[row["status"]], row["message"])
            for row in checks
        )
        drawn = table(("RESOURCE", "DEVICE", "POD", "CHECK", "RESULT", "DETAIL"), rows, wide=True)
    else:
        drawn = table(("VENDOR", "DEVICES", "CHECK", "RESULT", "DETAIL"), _grouped(checks))
    return "\n".join([drawn, "", *_remedies(checks), paragraph(_outcome(result))])


def _draw_fleet(results: Sequence[Json], wide: bool) -> str:
    """Draws what failed or was not verified on any node, and one line that counts the nodes. `wide` adds the rest."""
    shown = tuple(_RESULTS) if wide else ("failed", "skipped")
    rows = [[result["node"], *row] for result in results for row in _grouped(result["checks"], shown)]
    drawn = [table(("NODE", "VENDOR", "DEVICES", "CHECK", "RESULT", "DETAIL"), rows, wide=wide), ""] if rows else []
    counts = Counter((result["passed"], result["complete"]) for result in results)
    summary = f"{counts[True, True] + counts[True, False]} of {len(results)} nodes passed"
    if counts[True, False]:
        summary += f", {counts[True, False]} of them with checks that were not verified"
    if others := [result["node"] for result in results if not result["passed"]]:
        summary += f". These did not pass: {', '.join(others)}"
    remedies = _remedies([row for result in results for row in result["checks"]])
    return "\n".join([*drawn, *remedies, paragraph(f"{summary}.")])
