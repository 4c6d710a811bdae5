"""Why a workload's device pods were never created, so that there is no pod to ask about."""

from collections.abc import Iterator

from hami_plugin.diagnostics.reasons import Reason
from hami_plugin.diagnostics.sources import Objects
from hami_plugin.diagnostics.workloads import Workload
from hami_plugin.text import printable


def explain(objects: Objects) -> Iterator[tuple[Workload, Reason]]:
    """Yields each workload whose pods the API server refuses. A Deployment stands for its ReplicaSets."""
    failures = {
        workload.uid: workload.failure or objects.not_created.get(workload.uid, ("", ""))[1]
        for workload in objects.workloads
    }
    for workload in objects.workloads:
        said = workload.failure or failures[workload.uid]
        if said and not (workload.owner and failures.get(workload.owner)):
            yield workload, _reason(workload, said)


def _reason(workload: Workload, said: str) -> Reason:
    # The text before that names a pod which never existed, and differs with every attempt.
    refusal = printable(said.partition(" is forbidden: ")[2] or said, 600)
    message = f"the API server refuses to create its pods: {refusal}"
    quotas = f"`kubectl describe resourcequota -n {workload.template.namespace}`"
    if "exceed" in refusal and "quota" in refusal:
        remedy = f"raise the ResourceQuota, ask for less, or end another pod of the namespace; see {quotas}"
        return Reason("QuotaExceeded", message, remedy)
    if "failed quota" in refusal:
        remedy = f"set the requests and limits that the ResourceQuota counts in the pod template; see {quotas}"
        return Reason("PodNotCreated", message, remedy)
    return Reason(
        "PodNotCreated", message, f"correct the pod template of the {workload.kind}, or the rule that it breaks"
    )
