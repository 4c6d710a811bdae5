"""Typed options that come from the command line or the environment."""

import argparse
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from hami_plugin.errors import ConfigError
from hami_plugin.text import excerpt

T = TypeVar("T")
Reader = Callable[[Any], T]  # raises ValueError saying what it expected


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value.strip()


class _Schema:
    """A reader for a pydantic type. Whatever is wrong with a value, its error says what is `expected`."""

    def __init__(self, schema: Any, expected: str, placeholder: str = "") -> None:
        self._adapter = TypeAdapter(schema)
        self.expected = expected
        self.placeholder = placeholder

    def __call__(self, value: object) -> Any:
        try:
            return self._adapter.validate_python(value)
        except ValidationError:
            raise ValueError(self.expected) from None


def matching(pattern: str, expected: str) -> Reader[str]:
    return _Schema(Annotated[str, Field(pattern=f"^(?:{pattern})$"), BeforeValidator(text)], expected)


@functools.cache
def number(low: float, high: float) -> Reader[float]:
    plain = matching("[^_]+", "a number")
    parsed = BeforeValidator(lambda value: float(plain(value)))  # Python's float also reads full-width digits
    return _Schema(Annotated[float, Field(ge=low, le=high), parsed], f"a number from {low:g} to {high:g}", "NUMBER")


@functools.cache
def whole(low: int = 0, high: int = 2**31 - 1) -> Reader[int]:
    return _Schema(Annotated[int, BeforeValidator(number(low, high))], f"a whole number from {low} to {high}", "NUMBER")


@functools.cache
def one_of(*choices: str) -> Reader[str]:
    lower_case = BeforeValidator(lambda value: text(value).lower())
    placeholder = "|".join(filter(None, choices))
    return _Schema(Annotated[Literal[choices], lower_case], "one of " + ", ".join(choices), placeholder)


_BOOLEAN_WORDS = one_of("true", "t", "1", "yes", "on", "false", "f", "0", "no", "off")
boolean: Reader[bool] = _Schema(Annotated[bool, BeforeValidator(_BOOLEAN_WORDS)], "true or false", "true|false")


def duration(value: object) -> int:
    """Reads a time such as `1h30m`, and returns it in seconds."""
    if not re.fullmatch(r"([0-9]{1,6}[dhms])+", text(value)):
        raise ValueError("a time such as 30m or 1h30m")
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"([0-9]+)([dhms])", text(value)))


def listed(item: Reader[T]) -> Reader[tuple[T, ...]]:
    """Returns a reader for a list in a file, or for comma-separated items in a flag."""

    def read(value: object) -> tuple[T, ...]:
        items = [part for part in value.split(",") if part.strip()] if isinstance(value, str) else value
        if not isinstance(items, list):
            raise ValueError("a list")
        try:
            return tuple(map(item, items))
        except ValueError as error:
            raise ValueError(f"a list in which each item is {error}") from None

    return read


@dataclass(frozen=True, eq=False)
class Option(Generic[T]):
    """One flag with its variables, its reader and its default."""

    name: str
    read: Reader[T]
    default: T
    help: str
    variables: tuple[str, ...] = ()  # upstream's names, read after ours
    spellings: tuple[str, ...] = ()
    repeatable: bool = False
    placeholder: str = ""  # stands for the value in --help, where neither its type nor the flag's name says enough

    @property
    def variable(self) -> str:
        return "HAMI_PLUGIN_" + self.name.upper().replace("-", "_")

    @property
    def metavar(self) -> str:
        """Returns the word for the value in --help: its choices or type, or else the last word of the flag's name."""
        if self.placeholder:
            return self.placeholder
        if isinstance(self.read, _Schema) and self.read.placeholder:
            return self.read.placeholder
        return "DURATION" if self.read is duration else self.name.rpartition("-")[2].upper()

    @property
    def shown_default(self) -> str:
        """Returns the default as a user would type it, or nothing if the flag has none."""
        if self.default is None:
            return ""
        if self.read is duration and isinstance(self.default, int):
            return f"{self.default}s" if self.default else ""
        if isinstance(self.default, tuple):
            return ",".join(map(str, self.default))
        if isinstance(self.default, bool):
            return str(self.default).lower()
        return f"{self.default:g}" if isinstance(self.default, float) else str(self.default)

    def add_to(self, parser: argparse._ActionsContainer, hidden: bool = False) -> None:
        default = f" (default: {self.shown_default})" if self.shown_default else ""
        extra: dict[str, Any] = {"nargs": "?", "const": "true"} if self.read is boolean else {}
        variables = ", ".join(f"${name}" for name in (self.variable, *self.variables))
        parser.add_argument(
            f"--{self.name}",
            *self.spellings,
            dest=self.name,
            action="append",
            metavar=self.metavar,
            help=argparse.SUPPRESS if hidden else f"{self.help}{default} [{variables}]",
            **extra,
        )


class Flags:
    """The values of a command's options, and where each came from."""

    def __init__(
        self, options: Iterable[Option[Any]] = (), given: Mapping[str, Any] = {}, environ: Mapping[str, str] = {}
    ) -> None:
        self.options = tuple(options)
        self._found: dict[Option[Any], tuple[Any, str]] = {}
        for option in self.options:
            if values := given.get(option.name):
                raw = ",".join(values) if option.repeatable else values[-1]
                origin = f"--{option.name}"
            elif name := next((name for name in (option.variable, *option.variables) if environ.get(name)), None):
                raw = environ[name]
                origin = f"${name}"
            else:
                continue
            try:
                self._found[option] = option.read(raw), origin
            except ValueError as error:
                raise ConfigError(f"{origin} is {excerpt(raw)}, but must be {error}") from None

    def __getitem__(self, option: Option[T]) -> T:
        value: T = self._found[option][0] if option in self._found else option.default
        return value

    def origin(self, option: Option[Any]) -> str | None:
        """Returns the flag or variable that set the option, or None if none did."""
        return self._found[option][1] if option in self._found else None
