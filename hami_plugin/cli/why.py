"""`hami-plugin why`."""

import argparse
from dataclasses import replace

from hami_plugin.cli import fleet
from hami_plugin.cli.output import OUTPUT, paragraph, print_json
from hami_plugin.config import selectors
from hami_plugin.config.flags import Flags
from hami_plugin.diagnostics.sources import PodDetails
from hami_plugin.diagnostics.why import OTHER, Explainer, Reason
from hami_plugin.errors import ConfigError
from hami_plugin.text import excerpt, natural

POD_SELECTOR = replace(fleet.SELECTOR, help="only pods with these labels")
OPTIONS = (*fleet.OPTIONS, POD_SELECTOR, fleet.NAMESPACE)
EXAMPLE = "why trainer-0 -n vision"
_MOST_NAMES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pod", nargs="?", metavar="POD", help="without it, every device pod that waits or was refused")
    parser.add_argument("-A", "--all-namespaces", action="store_true", help="look in every namespace")


def _namespace(flags: Flags, given: argparse.Namespace) -> str:
    """Returns the namespace to look in, or empty text for all. A saved file has no context that names one."""
    if given.all_namespaces:
        return ""
    return flags[fleet.NAMESPACE] or ("" if flags[fleet.FILE] else fleet.connect(flags).default_namespace())


def main(flags: Flags, given: argparse.Namespace) -> int:
    namespace = _namespace(flags, given)
    found = fleet.read(flags, with_causes=True)
    not_running = found.objects.not_running
    if name := (given.pod or "").removeprefix("pod/"):
        by_key = {details.pod.key: details for details in not_running}
        named = [pod for pod in found.objects.pods if pod.name == name and namespace in ("", pod.namespace)]
        if not named:
            raise ConfigError(
                f"there is no pod {excerpt(name)} in {namespace or 'any namespace'}; check its name and -n"
            )
        not_running = [by_key.get(pod.key) or PodDetails(pod) for pod in named]
    explainer = Explainer(found.reports, found.schemes, found.objects)
    answers = [
        (details.pod, answer)
        for details in sorted(not_running, key=lambda details: natural(details.pod.key))
        if namespace in ("", details.pod.namespace) and selectors.match_all(flags[POD_SELECTOR], details.labels)
        if name or explainer.resources_of(details.pod)
        if (answer := explainer.explain(details)).cause != OTHER or name
    ]
    if flags[OUTPUT] == "json":
        pods = [
            {"namespace": pod.namespace, "name": pod.name, "phase": pod.phase, **answer._asdict()}
            for pod, answer in answers
        ]
        print_json({"pods": pods})
    else:
        alike: dict[Reason, list[str]] = {}
        for pod, answer in answers:
            alike.setdefault(answer._replace(nodes=()), []).append(pod.key)
        nothing = f"No device pod waits or was refused in {namespace or 'any namespace'}."
        print("\n\n".join(_draw(answer, names, flags[OUTPUT] == "wide") for answer, names in alike.items()) or nothing)
    return int(any(answer.cause != OTHER for _, answer in answers))


def _draw(answer: Reason, names: list[str], wide: bool) -> str:
    shown = names if wide else names[:_MOST_NAMES]
    more = f" and {len(names) - len(shown)} more" if len(shown) < len(names) else ""
    title = paragraph(f"{', '.join(shown)}{more}: {answer.cause}", style="bold")
    return "\n".join([title, paragraph(answer.message, "  "), paragraph(f"remedy: {answer.remedy}", "  ")])
