"""Checks that the containers which name a claim can share it, and groups its requests for them. Pure functions.

A container gets the CDI edits of every request that it names, and where two set one variable the last wins. Each group
of requests has one limiter total, which all of its containers count against.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from hami_plugin.errors import Refusal
from hami_plugin.frontends.dra.allocations import User
from hami_plugin.frontends.dra.records import JOINED_BY, WHOLE_CLAIM, PreparedClaim
from hami_plugin.model.allocation import ContainerEdits
from hami_plugin.model.pods import Role


def _mentions(users: Iterable[User]) -> dict[tuple[str, str], set[str]]:
    """Returns the requests that each container names, by pod and container. It leaves out those that name the claim."""
    named: dict[tuple[str, str], set[str]] = {}
    for pod, use in users:
        named.setdefault((pod.key, use.container.name), set()).add(use.request)
    return {container: requests for container, requests in named.items() if "" not in requests}


def group_requests(requests: Iterable[str], users: Sequence[User]) -> list[str]:
    """Joins the requests that exactly the same containers name, so that those get one set of variables for them."""
    mentions = _mentions(users)
    groups: dict[object, list[str]] = {}
    for request in dict.fromkeys(requests):
        containers = frozenset(container for container, named in mentions.items() if request in named)
        groups.setdefault(containers or request, []).append(request)
    return [JOINED_BY.join(group) for group in groups.values()]


def users_of_group(group: str, users: Iterable[User]) -> list[User]:
    return [(pod, use) for pod, use in users if not use.request or use.request in group.split(JOINED_BY)]


def run_together(users: Sequence[User]) -> list[tuple[User, User]]:
    """Returns the pairs of different containers that can run at the same time. A pod's users must be in its order."""
    return [
        ((pod, first), (other, second))
        for (pod, first), (other, second) in itertools.combinations(users, 2)
        if pod.uid != other.uid or (first.container != second.container and first.container.role is not Role.INIT)
    ]


def check_totals(limited: Iterable[str], users: Sequence[User]) -> None:
    """Raises Refusal if a limited group's booking could be used twice: by itself, and as part of the whole claim."""
    mentions = _mentions(users)
    for group in limited:
        for pair in run_together(users_of_group(group, users)):
            whole = [use for pod, use in pair if (pod.key, use.container.name) not in mentions]
            if len(whole) == 1:
                other = next(use for _, use in pair if use is not whole[0])
                raise Refusal(
                    f"the container {whole[0].container.name} names the whole claim and {other.container.name} names "
                    f"its request {other.request}, so each could use that share in full; make both name the "
                    "same request, or both the whole claim"
                )


def combined_groups(groups: Mapping[str, ContainerEdits], users: Sequence[User]) -> set[str]:
    """Returns the groups that some container gets together with another. Raises Refusal if their settings collide."""
    combined = set()
    for (_, container), named in _mentions(users).items():
        got = [group for group in groups if group != WHOLE_CLAIM and not named.isdisjoint(group.split(JOINED_BY))]
        for first, second in itertools.combinations(got, 2):
            # Limits go by a device's position in the container, which a group's own edits cannot know.
            if groups[first].env != groups[second].env or groups[first].mounts or groups[second].mounts:
                raise Refusal(
                    f"the container {container} names its requests {first} and {second}, which others name apart, "
                    "so their settings would collide; give that container a claim of its own"
                )
            combined |= {first, second}
    return combined


def check_other_claims(requests: Collection[str], users: Sequence[User], others: Sequence[PreparedClaim]) -> None:
    """Raises Refusal if a container also gets devices from one of the vendor's other claims."""
    for pod, use in (user for user in users if not user[1].request or user[1].request in requests):
        named = {(pod.claim_key(each), each.request) for each in pod.claims if each.container == use.container}
        for other in (each for each in others if pod.uid in each.pod_uids):
            theirs = ("", *(request for part in other.parts for request in part.requests))
            if any((other.key, request) in named for request in theirs):
                raise Refusal(
                    f"the container {use.container.name} also gets {other.vendor} devices from {other.key}, and their "
                    "settings would collide; ask for them in one claim, of one DeviceClass"
                )
