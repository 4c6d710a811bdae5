"""`hami-plugin verify`, also installed as `kubectl hami verify`."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hami_plugin.cli import fleet
from hami_plugin.cli.output import OUTPUT, alarming, paragraph, print_json, table
from hami_plugin.config import options
from hami_plugin.config.flags import Flags, Option, boolean, listed, text, whole
from hami_plugin.diagnostics.report import NodeReport
from hami_plugin.diagnostics.verify import evidence, judging, plan
from hami_plugin.diagnostics.verify.pods import CanaryPod, CanaryPods
from hami_plugin.errors import ApiError, ConfigError
from hami_plugin.model.pods import Json
from hami_plugin.text import excerpt
from hami_plugin.vendors.registry import VENDORS

_USUAL_IMAGE = "docker.io/library/debian:12-slim"
_BOOKING_SECONDS = 10
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
IMAGE: Option[tuple[str, ...]] = Option(
    "image",
    listed(text),
    (),
    f"[VENDOR=]IMAGE with glibc and sh, in place of {_USUAL_IMAGE}; repeatable",
    repeatable=True,
)
TIMEOUT = Option("timeout", whole(1, 3600), 120, "seconds to wait for the canaries")
RECORD: Option[Path | None] = Option(
    "record", options.folder, None, "save the CLIs' answers, settings and logs in this folder"
)
SCHEDULER_NAME = Option("scheduler-name", text, "", "the canaries' schedulerName, where no webhook sets it")
RUNTIME_CLASS = Option("runtime-class", text, "", "the canaries' runtimeClassName")
HOST_NETWORK = Option("host-network", boolean, False, "run the canaries on the node's own network")
NAMESPACE = replace(fleet.NAMESPACE, help="where the canaries run; by default the context's")
OPTIONS = (
    *(IMAGE, TIMEOUT, RECORD, SCHEDULER_NAME, RUNTIME_CLASS, HOST_NETWORK, NAMESPACE),
    *(OUTPUT, options.KUBECONFIG, fleet.CONTEXT, options.CONFIG_FILE),
)
EXAMPLE = "verify gpu-7 --record report"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("node", metavar="NODE")


def _images(flags: Flags) -> dict[str, str]:
    images = {"": _USUAL_IMAGE} | dict(image.rpartition("=")[::2] for image in flags[IMAGE])
    for vendor in images.keys() - {"", *VENDORS}:
        raise ConfigError(f"--image names no vendor {excerpt(vendor)}; choose from {', '.join(VENDORS)}")
    return images


def _report(flags: Flags, node: str) -> NodeReport:
    return fleet.read(flags, [node]).reports[0]


def _report_with(flags: Flags, node: str, canaries: Sequence[CanaryPod]) -> NodeReport:
    """Reads the node until it lists the canaries. Without a scheduler it does so a moment after they start."""
    deadline = time.monotonic() + _BOOKING_SECONDS
    while True:
        report = _report(flags, node)
        is_complete = all(judging.assignment(report, canary.key) for canary in canaries if canary.output)
        if is_complete or time.monotonic() > deadline:
            return report
        time.sleep(0.5)


def main(flags: Flags, given: argparse.Namespace) -> int:
    images = _images(flags)
    api = fleet.connect(flags)
    before = _report(flags, given.node)
    if not before.described or not before.registers:
        raise ConfigError(f"no hami-plugin offers devices on {given.node}; see `kubectl hami inspect {given.node}`")
    if record := flags[RECORD]:
        evidence.make_folder(record)
    scheduler = flags[SCHEDULER_NAME] or max(register.scheme.scheduler_name for register in before.registers)
    namespace = flags[NAMESPACE] or api.default_namespace()
    setting = plan.CanarySettings(
        namespace, images, scheduler, flags[RUNTIME_CLASS], flags[HOST_NETWORK], flags[TIMEOUT]
    )
    plans = [plan.plan(before, register) for register in before.registers]
    canaries = CanaryPods(api, given.node, setting)
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in _ENDING_SIGNALS}
    try:
        for planned in plans:
            canaries.create(planned)
        canaries.watch(time.monotonic() + flags[TIMEOUT])
        rows = judging.results(_report_with(flags, given.node, canaries.all), plans, canaries.all)
    except ApiError as error:
        raise ConfigError(f"{error}; it needs to make pods in {namespace}, or pass -n for another namespace") from None
    finally:
        for number in _ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not leave them behind
        left = canaries.remove()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if left:
            print(f"{', '.join(left)} may be left; run `kubectl delete pods -A -l {plan.LABEL}`", file=sys.stderr)
    result = {"node": given.node, "passed": judging.passed(rows), "checks": rows}
    if flags[OUTPUT] == "json":
        print_json(result)
    else:
        print(_draw(result, flags[OUTPUT] == "wide"))
    if record:
        for missing in evidence.save(record, api, _kubectl(flags), result, canaries.all):
            print(paragraph(f"Not recorded: {missing}"), file=sys.stderr)
    return int(not result["passed"])


def _kubectl(flags: Flags) -> list[str]:
    """Returns the kubectl command for this cluster. A $KUBECONFIG of several files is left for kubectl to read."""
    given = {"kubeconfig": flags[options.KUBECONFIG], "context": flags[fleet.CONTEXT]}
    extra = [f"--{name}={value}" for name, value in given.items() if value and value != os.environ.get("KUBECONFIG")]
    return ["kubectl", *extra]


def _draw(result: Json, wide: bool) -> str:
    checks = result["checks"]
    rows = [
        (
            row["resource"] if wide else row["vendor"],
            row["pod"] if wide else row["pod"] and row["pod"].rpartition("-")[2],
            row["check"],
            alarming("FAILED") if row["status"] == "failed" else row["status"],
            row["message"],
        )
        for row in checks
    ]
    remedies = dict.fromkeys(
        f"remedy for {row['vendor']} {row['check']}: {row['remedy']}" for row in checks if row["remedy"]
    )
    verdict = f"{result['node']} {'passed' if result['passed'] else 'did not pass'}."
    drawn = table(("RESOURCE" if wide else "VENDOR", "POD", "CHECK", "RESULT", "DETAIL"), rows, wide=wide)
    return "\n".join([drawn, "", *map(paragraph, remedies), paragraph(verdict)])
