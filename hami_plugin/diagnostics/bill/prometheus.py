"""A client for the two query endpoints of Prometheus's HTTP API."""

import ssl
from collections.abc import Mapping

import urllib3
from pydantic import BaseModel, FiniteFloat, ValidationError

from hami_plugin.errors import ConfigError, ParseError, PluginError
from hami_plugin.text import excerpt, printable

_TIMEOUT = urllib3.Timeout(connect=10, read=130)  # Prometheus gives up on a query after two minutes


class Series(BaseModel):
    """One series of an answer, with pairs of time and value: one for an instant query, or a list for a range."""

    metric: dict[str, str]
    value: tuple[FiniteFloat, FiniteFloat] = (0, 0)
    values: list[tuple[FiniteFloat, FiniteFloat]] = []


class _Data(BaseModel):
    result: list[Series]


class _Answer(BaseModel):
    data: _Data
    warnings: list[str] = []


class Prometheus:
    """Sends queries to one server, and collects its warnings, such as Thanos's about a store that did not answer."""

    def __init__(self, url: str, headers: Mapping[str, str], tls: ssl.SSLContext) -> None:
        self._url = url.rstrip("/")
        self._pool = urllib3.PoolManager(headers=headers, ssl_context=tls, timeout=_TIMEOUT, retries=False)
        self.warnings: set[str] = set()

    def instant(self, query: str, time: int) -> list[Series]:
        return self._ask("query", query=query, time=str(time))

    def range(self, query: str, times: range) -> list[Series]:
        return self._ask("query_range", query=query, start=str(times[0]), end=str(times[-1]), step=str(times.step))

    def _ask(self, endpoint: str, **fields: str) -> list[Series]:
        """Returns a query's series. No redirect is followed, so credentials reach no other server."""
        try:
            response = self._pool.request("GET", f"{self._url}/api/v1/{endpoint}", fields=fields, redirect=False)
        except urllib3.exceptions.SSLError as error:
            raise ConfigError(f"TLS to {self._url} failed ({error}); name its CA with --prometheus-ca-file") from None
        except urllib3.exceptions.HTTPError as error:
            raise ConfigError(f"{self._url} did not answer ({printable(error, 200)}); check --prometheus") from None
        if response.status in (401, 403):
            remedy = "check --prometheus-token-file, or --prometheus-user and --prometheus-password-file"
            raise ConfigError(f"{self._url} refused access ({response.status}); {remedy}")
        if response.status != 200:
            said = response.headers.get("Location") or response.data[:1000].decode(errors="replace")
            raise PluginError(f"{self._url} answered {response.status}: {excerpt(said)}; no bill was made")
        try:
            answer = _Answer.model_validate_json(response.data)
        except ValidationError:
            raise ParseError(f"{self._url} does not answer as Prometheus's API does; check --prometheus") from None
        self.warnings.update(answer.warnings)
        return answer.data.result
