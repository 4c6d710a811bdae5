"""`hami-plugin why`."""

import argparse
from dataclasses import replace

from hami_plugin.cli import fleet
from hami_plugin.cli.output import OUTPUT, paragraph, print_json
from hami_plugin.config import selectors
from hami_plugin.config.flags import Flags
from hami_plugin.diagnostics.sources import Story
from hami_plugin.diagnostics.why import OTHER, Answer, Explainer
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
    """Empty for all. A saved file has no context that could name one."""
    if given.all_namespaces:
        return ""
    return flags[fleet.NAMESPACE] or ("" if flags[fleet.FILE] else fleet.connect(flags).default_namespace())


def main(flags: Flags, given: argparse.Namespace) -> int:
    namespace = _namespace(flags, given)
    found = fleet.read(flags, with_causes=True)
    stories = found.objects.stories
    if name := (given.pod or "").removeprefix("pod/"):
        told = {story.pod.key: story for story in stories}
        named = [pod for pod in found.objects.pods if pod.name == name and namespace in ("", pod.namespace)]
        if not named:
            raise ConfigError(
                f"there is no pod {excerpt(name)} in {namespace or 'any namespace'}; check its name and -n"
            )
        stories = [told.get(pod.key) or Story(pod, {}, "", {}, "", "") for pod in named]
    explainer = Explainer(found.reports, found.schemes, found.objects)
    answers = [
        (story.pod, answer)
        for story in sorted(stories, key=lambda story: natural(story.pod.key))
        if namespace in ("", story.pod.namespace) and selectors.match_all(flags[POD_SELECTOR], story.labels)
        if name or explainer.resources_of(story.pod)
        if (answer := explainer.explain(story)).cause != OTHER or name
    ]
    if flags[OUTPUT] == "json":
        pods = [
            {"namespace": pod.namespace, "name": pod.name, "phase": pod.phase, **answer._asdict()}
            for pod, answer in answers
        ]
        print_json({"pods": pods})
    else:
        alike: dict[Answer, list[str]] = {}
        for pod, answer in answers:
            alike.setdefault(answer._replace(nodes=()), []).append(pod.key)
        nothing = f"No device pod waits or was refused in {namespace or 'any namespace'}."
        print("\n\n".join(_draw(answer, names, flags[OUTPUT] == "wide") for answer, names in alike.items()) or nothing)
    return int(any(answer.cause != OTHER for _, answer in answers))


def _draw(answer: Answer, names: list[str], wide: bool) -> str:
    shown = names if wide else names[:_MOST_NAMES]
    more = f" and {len(names) - len(shown)} more" if len(shown) < len(names) else ""
    title = paragraph(f"{', '.join(shown)}{more}: {answer.cause}", style="bold")
    return "\n".join([title, paragraph(answer.message, "  "), paragraph(f"remedy: {answer.remedy}", "  ")])
