"""A cluster-wide semaphore, made of a fixed number of Leases."""

import math
from datetime import UTC, datetime
from urllib.parse import quote

from hami_plugin import clock
from hami_plugin.errors import ApiError
from hami_plugin.kube.api import Api
from hami_plugin.model.pods import Json

DURATION_SECONDS = 900
RENEW_SECONDS = 60


def _holder(lease: Json | None) -> str:
    return str(((lease or {}).get("spec") or {}).get("holderIdentity") or "")


class LeaseSemaphore:
    """Takes, renews and gives back one of the Leases PREFIX-0, PREFIX-1 and so on.

    Invariant: each write depends on the version that was read, so a Lease never has two holders. Another holder's Lease
    has expired once this process has seen it unchanged for its duration, so the nodes' clocks need not agree.
    """

    def __init__(self, api: Api, *, namespace: str, prefix: str, count: int, identity: str) -> None:
        self._api = api
        self._path = f"/apis/coordination.k8s.io/v1/namespaces/{quote(namespace, safe='')}/leases"
        self._names = [f"{prefix}-{number}" for number in range(count)]
        self._identity = identity
        self._renewed_at = -math.inf
        self._seen: dict[str, tuple[str, float]] = {}  # each Lease's version, and when that was first read
        self.holders: list[str] = []  # as of the last read

    async def acquire(self) -> bool:
        """Takes a Lease or renews the one that is held, and returns whether one is held now. Raises ApiError."""
        began = clock.now()
        if began - self._renewed_at < RENEW_SECONDS:
            return True
        leases = await self._read()
        own = [name for name, lease in leases.items() if _holder(lease) == self._identity]
        for name in own or [name for name, lease in leases.items() if self._is_free(name, lease)]:
            if await self._write(name, leases[name], self._identity):
                self._renewed_at = began
                return True
        return False

    async def release(self) -> bool:
        """Gives back the Lease, also one that an earlier process took. Returns False if that must be tried again."""
        self._renewed_at = -math.inf
        own = {name: lease for name, lease in (await self._read()).items() if _holder(lease) == self._identity}
        return all([await self._write(name, lease, None) for name, lease in own.items()])

    async def _read(self) -> dict[str, Json | None]:
        leases = {name: await self._api.call_unless_absent("GET", f"{self._path}/{name}") for name in self._names}
        for name, lease in leases.items():
            version = lease["metadata"]["resourceVersion"] if lease else ""
            if name not in self._seen or self._seen[name][0] != version:
                self._seen[name] = version, clock.now()
        self.holders = sorted(filter(None, map(_holder, leases.values())))
        return leases

    def _is_free(self, name: str, lease: Json | None) -> bool:
        return not _holder(lease) or clock.now() - self._seen[name][1] > DURATION_SECONDS

    async def _write(self, name: str, lease: Json | None, holder: str | None) -> bool:
        """Sets a Lease's holder, and returns False if someone else has written it since it was read."""
        renewed = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        spec = {"holderIdentity": holder, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": renewed}
        try:
            if lease:
                metadata = {"resourceVersion": lease["metadata"]["resourceVersion"]}
                await self._api.call("PATCH", f"{self._path}/{name}", {"metadata": metadata, "spec": spec})
            else:
                await self._api.call("POST", self._path, {"metadata": {"name": name}, "spec": spec})
        except ApiError as error:
            if error.status != 409:
                raise
            return False
        return True
