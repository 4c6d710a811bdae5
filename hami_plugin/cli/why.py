"""`hami-plugin why`."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from hami_plugin.cli import fleet
from hami_plugin.cli.output import OUTPUT, paragraph, print_json
from hami_plugin.config import selectors
from hami_plugin.config.flags import Flags
from hami_plugin.diagnostics import uncreated
from hami_plugin.diagnostics.reasons import OTHER, Reason
from hami_plugin.diagnostics.sources import Objects, PodDetails
from hami_plugin.diagnostics.why import Explainer
from hami_plugin.errors import ConfigError
from hami_plugin.model.pods import Json, Pod
from hami_plugin.text import excerpt, natural

POD_SELECTOR = replace(fleet.SELECTOR, help="explain only the pods that have these labels")
OPTIONS = (*fleet.OPTIONS, POD_SELECTOR, fleet.NAMESPACE)
EXAMPLE = "why trainer-0 -n vision"
_MOST_NAMES = 3
_POD = "Pod"


class _Answer(NamedTuple):
    """The explanation for a pod, or for a workload whose pods cannot be created."""

    kind: str
    pod: Pod  # for a workload, its template under the workload's name
    reason: Reason

    @property
    def title(self) -> str:
        return self.pod.key if self.kind == _POD else f"{self.kind} {self.pod.key}"

    def as_json(self) -> Json:
        about = {"phase": self.pod.phase} if self.kind == _POD else {"kind": self.kind}
        return {"namespace": self.pod.namespace, "name": self.pod.name, **about, **self.reason._asdict()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pod", nargs="?", metavar="POD", help="a pod, or a workload such as job/NAME; by default, all of them"
    )
    parser.add_argument("-A", "--all-namespaces", action="store_true", help="look in every namespace")


def _namespace(flags: Flags, given: argparse.Namespace) -> str:
    """Returns the namespace to look in, or empty text for all. A saved file has no context that names one."""
    if given.all_namespaces:
        return ""
    return flags[fleet.NAMESPACE] or ("" if flags[fleet.FILE] else fleet.connect(flags).default_namespace())


def main(flags: Flags, given: argparse.Namespace) -> int:
    namespace = _namespace(flags, given)
    found = fleet.read(flags, with_causes=True, namespace=namespace)
    objects = found.objects
    kind, _, name = (given.pod or "").rpartition("/")

    def is_asked_for(own_kind: str, pod: Pod) -> bool:
        # As with kubectl, `deploy`, `deployment` and `deployments.apps` all name one kind.
        is_that_kind = own_kind.lower().startswith(kind.lower().partition(".")[0].removesuffix("s"))
        return namespace in ("", pod.namespace) and name in ("", pod.name) and is_that_kind

    pods = [details for details in _pods(objects, bool(name)) if is_asked_for(_POD, details.pod)]
    workloads = [pair for pair in uncreated.explain(objects) if is_asked_for(pair[0].kind, pair[0].template)]
    where = namespace or "any namespace"
    if name and not pods and not workloads:
        raise ConfigError(
            f"there is no pod {excerpt(name)} in {where}, and no workload of that name is known to be refused its "
            "device pods; check the name and -n, or leave the name out"
        )
    explainer = Explainer(found.reports, found.schemes, objects)
    answers = [
        _Answer(_POD, details.pod, reason)
        for details in pods
        if selectors.match_all(flags[POD_SELECTOR], details.labels) and (name or explainer.uses_devices(details))
        if (reason := explainer.explain(details)).cause != OTHER or name
    ]
    answers += [
        _Answer(workload.kind, workload.template, reason)
        for workload, reason in workloads
        if selectors.match_all(flags[POD_SELECTOR], workload.labels)
        if name or workload.template.claims or explainer.resources_of(workload.template)
    ]
    answers.sort(key=lambda answer: natural(answer.pod.key))
    if flags[OUTPUT] == "json":
        print_json(
            {
                "pods": [answer.as_json() for answer in answers if answer.kind == _POD],
                "workloads": [answer.as_json() for answer in answers if answer.kind != _POD],
                "not_read": objects.denied,
            }
        )
    else:
        print(_draw_all(answers, flags[OUTPUT] == "wide") or f"No device pod waits or was refused in {where}.")
        if objects.partial:
            unread = f"You may not list {' or '.join(objects.denied)}"
            print("\n" + paragraph(f"{unread}, so the devices' free room and health were not checked."))
    return int(any(answer.reason.cause != OTHER for answer in answers))


def _pods(objects: Objects, with_all: bool) -> Iterator[PodDetails]:
    """Yields the pods that do not run and those that hold devices. `with_all` adds every other pod."""
    not_running = {details.pod.key: details for details in objects.not_running}
    for pod in objects.pods:
        if pod.key in not_running:
            yield not_running[pod.key]
        elif with_all or pod.key in objects.labels:
            yield PodDetails(pod, labels=objects.labels.get(pod.key, {}))


def _draw_all(answers: list[_Answer], wide: bool) -> str:
    """Draws each distinct reason once, with all the pods that share it."""
    alike: dict[Reason, list[str]] = {}
    for answer in answers:
        alike.setdefault(answer.reason._replace(nodes=()), []).append(answer.title)
    return "\n\n".join(_draw(reason, titles, wide) for reason, titles in alike.items())


def _draw(reason: Reason, titles: list[str], wide: bool) -> str:
    shown = titles if wide else titles[:_MOST_NAMES]
    more = f" and {len(titles) - len(shown)} more" if len(shown) < len(titles) else ""
    lines = [reason.message, f"remedy: {reason.remedy}"]
    if reason.scheduler_message not in reason.message:
        lines.append(f"the scheduler says: {reason.scheduler_message}")
    if reason.not_checked:
        lines.append(f"not checked: {'; '.join(reason.not_checked)}")
    title = paragraph(f"{', '.join(shown)}{more}: {reason.cause}", style="bold")
    return "\n".join([title, *(paragraph(line, "  ") for line in lines)])
