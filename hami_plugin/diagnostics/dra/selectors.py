"""Evaluates the CEL selectors of claims and DeviceClasses on a device, with Kubernetes' quantities and versions.

Tenants write selectors, and the library sets no limit on their cost. So a selector is run only if its shape bounds
that cost, and is given up once it proves slow. Whatever is not evaluated raises NotEvaluated; nothing is guessed.
"""

import re
import time
from collections.abc import Callable, Hashable
from decimal import Decimal
from typing import Any

import cel

from hami_plugin.diagnostics.dra.devices import Device
from hami_plugin.model.pods import Json, quantity

MOST_CHARACTERS = 10 * 1024  # the API server's limit
MOST_PATTERNS = 4
MOST_CHARACTERS_WITH_LOOP = 1024
MOST_SECONDS = 2.0  # of CPU time for one selector, and a millisecond more for each device
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LOOP = re.compile(r"\b(?:all|exists|exists_one|existsOne|map|filter)\s*(?:\(|//)")
_PATTERN = re.compile(r"\bmatches\s*(?:\(|//)")
_DOMAIN = re.compile(rf"""{_STRING}|\bdevice\.(attributes|capacity)\[\s*['"]([\w.-]+)['"]\s*\]""")
_NAMED = re.compile(
    r"""\bdevice\.(?:driver|allowMultipleAllocations)\b"""
    r"""|\bdevice\.(?:attributes|capacity)\[['"][\w.-]+['"]\](?:\.(\w+)\b(?!\s*\()|\[['"](\w+)['"]\])"""
    r"""|['"](\w+)['"] in device\.(?:attributes|capacity)\[['"][\w.-]+['"]\](?![.\[])"""
)
_VERSION = re.compile(r"(0|[1-9][0-9]{0,17})\.(0|[1-9][0-9]{0,17})\.(0|[1-9][0-9]{0,17})")
_QUANTITY = re.compile(r"[0-9]{1,15}(\.[0-9]{1,9})?([KMGT]i|[kMGT])?")


class NotEvaluated(Exception):
    """The selector's result is unknown here. The message says why."""


class MissingKey(Exception):
    """The selector reads an attribute or a capacity that the device lacks, which is an error to the scheduler too."""


def _quantity(text: str) -> Json:
    """Parses a quantity that is a whole number. Others are left unevaluated, rather than rounded."""
    match = _QUANTITY.fullmatch(text)
    if not match or (Decimal(text.removesuffix(match[2] or "")) * quantity(f"1{match[2] or ''}")) != quantity(text):
        raise ValueError(text)
    return {"quantity": quantity(text)}


def _version(text: str) -> Json:
    """Parses a version of three numbers. One with a pre-release is left unevaluated."""
    if not (match := _VERSION.fullmatch(text)):
        raise ValueError(text)
    return {"semver": list(map(int, match.groups()))}


def _compare(left: Json, right: Json) -> int:
    (kind,) = left
    return int(left[kind] > right[kind]) - int(left[kind] < right[kind])


def _amount(value: Json | int) -> int:
    return value if isinstance(value, int) else int(value["quantity"])


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "quantity": _quantity,
    "semver": _version,
    "compareTo": _compare,
    "isGreaterThan": lambda left, right: _compare(left, right) > 0,
    "isLessThan": lambda left, right: _compare(left, right) < 0,
    "asInteger": lambda value: value["quantity"],
    "asApproximateFloat": lambda value: float(value["quantity"]),
    "add": lambda left, right: {"quantity": left["quantity"] + _amount(right)},
    "sub": lambda left, right: {"quantity": left["quantity"] - _amount(right)},
    "major": lambda value: value["semver"][0],
    "minor": lambda value: value["semver"][1],
    "patch": lambda value: value["semver"][2],
    "lowerAscii": lambda text: text.encode().lower().decode(),
    "upperAscii": lambda text: text.encode().upper().decode(),
}
_BUILT_IN = {"contains", "startsWith", "endsWith", "matches", "size", "int", "string", "double"}


def _value(attribute: Json) -> Any:
    ((kind, value),) = attribute.items()
    return _version(value) if kind == "version" else value


class Selector:
    """One expression. Devices that agree in all that it reads share one evaluation."""

    def __init__(self, expression: str) -> None:
        self.expression = expression
        self._results: dict[Hashable, bool | MissingKey] = {}
        self._domains: set[tuple[str, str]] = set()
        self._names: list[str] | None = None  # of the attributes and capacities that it reads; None if it can read any
        self._program: cel.Program | None = None
        self._seconds = 0.0
        self._refusal = self._compile()

    def _compile(self) -> str:
        """Prepares the expression, or returns why it is not run."""
        text = self.expression
        if len(text) > MOST_CHARACTERS:
            return "it is longer than Kubernetes allows"
        loops, patterns = len(_LOOP.findall(text)), len(_PATTERN.findall(text))
        if patterns > MOST_PATTERNS or (loops and (loops > 1 or patterns or len(text) > MOST_CHARACTERS_WITH_LOOP)):
            return "its loops or regular expressions could take too long"
        try:
            self._program = cel.compile(_DOMAIN.sub(self._with_default, text))
        except ValueError:
            return "it has syntax that this command does not know"
        called = {name for name in self._program.functions() if name[0].isalpha()}
        if unknown := called - _BUILT_IN - _FUNCTIONS.keys():
            return f"it calls {min(unknown)}(), which this command does not know"
        named = _NAMED.findall(text)
        if len(named) == len(re.findall(r"\bdevice\b", text)):
            names = {name for groups in named for name in groups if name}
            self._names = [*names, *{f"{domain}/{name}" for _, domain in self._domains for name in names}]
        return ""

    def _with_default(self, match: re.Match[str]) -> str:
        """Points a look-up of a domain at maps that have it, since Kubernetes gives an empty map for an absent one."""
        if not match[1]:
            return match[0]
        self._domains.add((match[1], match[2]))
        return f"padded.{match[1]}['{match[2]}']"

    def matches(self, device: Device) -> bool:
        """Tells whether the expression selects the device. Raises MissingKey or NotEvaluated."""
        if self._refusal:
            raise NotEvaluated(self._refusal)
        attributes, capacities = self._inputs(device)
        key = repr((device.driver, device.shareable, attributes, capacities))
        if key not in self._results:
            self._results[key] = self._evaluate(device, attributes, capacities)
        result = self._results[key]
        if isinstance(result, MissingKey):
            raise MissingKey(*result.args)
        return result

    def _inputs(self, device: Device) -> tuple[Json, dict[str, int]]:
        """Returns the device's attributes and capacities that the expression can read."""
        if self._names is None:
            return dict(device.attributes), {name: capacity.total for name, capacity in device.capacity.items()}
        return (
            {name: device.attributes[name] for name in self._names if name in device.attributes},
            {name: device.capacity[name].total for name in self._names if name in device.capacity},
        )

    def _evaluate(self, device: Device, attributes: Json, capacities: dict[str, int]) -> bool | MissingKey:
        assert self._program
        started = time.thread_time()
        try:
            result = self._program.execute(cel.Context(self._variables(device, attributes, capacities), _FUNCTIONS))
        except KeyError as error:
            # With a computed domain, the missing key may be one for which Kubernetes has an empty map.
            result = MissingKey(error.args[0]) if self._names is not None else None
        except (ValueError, TypeError, RuntimeError, ArithmeticError, LookupError, AttributeError):
            result = None
        self._seconds += time.thread_time() - started - 0.001
        if self._seconds > MOST_SECONDS:
            self._refusal = "it takes too long"
        if not isinstance(result, bool | MissingKey):
            raise NotEvaluated("it gives no result here")
        return result

    def _variables(self, device: Device, attributes: Json, capacities: dict[str, int]) -> Json:
        values = {
            "attributes": {name: _value(attribute) for name, attribute in attributes.items()},
            "capacity": {name: {"quantity": total} for name, total in capacities.items()},
        }
        nested: dict[str, dict[str, Json]] = {"attributes": {}, "capacity": {}}
        for part, entries in values.items():
            for name, value in entries.items():
                domain, _, short = name.rpartition("/")
                nested[part].setdefault(domain or device.driver, {})[short] = value
        padded: dict[str, dict[str, Json]] = {"attributes": {}, "capacity": {}}
        for part, domain in self._domains:
            padded[part][domain] = nested[part].get(domain, {})
        own = {"driver": device.driver, "allowMultipleAllocations": device.shareable}
        return {"device": own | nested, "padded": padded}
