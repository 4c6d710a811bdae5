"""What the commands that look at a whole cluster have in common."""

import functools
import logging
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from hami_plugin.cli.output import OUTPUT
from hami_plugin.config import options, selectors
from hami_plugin.config.flags import Flags, Option, listed, text
from hami_plugin.config.sources import read_sources
from hami_plugin.config.view import ConfigView
from hami_plugin.diagnostics import sources, summary
from hami_plugin.diagnostics.report import NodeReport
from hami_plugin.diagnostics.schemes import Scheme, schemes
from hami_plugin.diagnostics.sources import Objects
from hami_plugin.errors import ConfigError
from hami_plugin.kube.api import Api, CommandApi
from hami_plugin.text import excerpt

log = logging.getLogger(__name__)

FILE: Option[tuple[str, ...]] = Option(
    "file",
    listed(text),
    (),
    "read a saved `kubectl get nodes,pods -A -o json` (or yaml) instead of a cluster; - is standard input; can be"
    " repeated",
    (),
    ("-f",),
    True,
)
CONTEXT = Option("context", text, "", "the kubeconfig context to use")
SELECTOR: Option[tuple[selectors.Term, ...]] = Option(
    "selector", selectors.parse, (), "look only at the nodes that match this label selector", (), ("-l",)
)
NAMESPACE = Option("namespace", text, "", "look only at the pods of this namespace", (), ("-n",))
OPTIONS = (OUTPUT, FILE, options.KUBECONFIG, CONTEXT, options.CONFIG_FILE)


class Fleet(NamedTuple):
    """The objects, and a report on each of the nodes that were asked for."""

    objects: Objects
    schemes: Sequence[Scheme]
    reports: Sequence[NodeReport]


def kubeconfig(flags: Flags) -> str:
    """Returns the kubeconfig's path. Unlike the daemon, a command also looks where kubectl does."""
    usual = Path(os.path.expanduser("~/.kube/config"))
    return flags[options.KUBECONFIG] or (str(usual) if usual.exists() else "")


@functools.lru_cache(maxsize=1)
def connect(flags: Flags) -> Api:
    """Returns the command's one client, so that it logs in once and stays with one cluster."""
    if not kubeconfig(flags) and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise ConfigError(
            "there is no kubeconfig: neither $KUBECONFIG nor ~/.kube/config exists. Set up access to the cluster as "
            "for kubectl, or pass --kubeconfig"
        )
    return CommandApi(kubeconfig(flags), flags[CONTEXT] or None)


def read(flags: Flags, names: Sequence[str] = (), with_causes: bool = False, namespace: str = "") -> Fleet:
    """Reads the cluster or the saved files, and reports on the chosen nodes.

    With `namespace`, a user who may read only that namespace gets its objects and no report.
    """
    files = flags[FILE]
    if files:
        objects = sources.from_files(files)
    else:
        objects = sources.from_cluster(connect(flags), names, with_causes, namespace)
    if missing := set(names) - {node.name for node in objects.nodes}:
        raise ConfigError(f"the input has no node named {excerpt(min(missing))}")
    named = [node for node in objects.nodes if node.name in names or not names]
    objects.nodes = [node for node in named if selectors.match_all(flags[SELECTOR], node.labels)]
    known = schemes(ConfigView([source for source in read_sources(flags) if not source.per_node], flags, "", {}))
    has_pods = bool(objects.pods) or not files
    reports = [] if objects.partial else summary.reports(objects, known, datetime.now(UTC), has_pods)
    if files and any(finding.code == "ClaimsUnread" for report in reports for finding in report.findings):
        log.warning("the input lacks some resourceclaims, so devices that show as free may be held; save them too")
    if not has_pods:
        log.warning("the input has no pods, so devices that show as free may be held; save them too")
    return Fleet(objects, known, reports)
