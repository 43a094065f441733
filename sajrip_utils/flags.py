"""Types for flags that know their range, and the check that holds the command line and Python callers to them."""

import dataclasses
import numbers
import os
import sys
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from d4rl_tasks import UserError


@dataclasses.dataclass(frozen=True)
class Between:
    low: float
    high: float
    above_low: bool = False  # True leaves `low` itself out

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high and not (self.above_low and value == self.low)

    def __str__(self) -> str:
        return f"{'above' if self.above_low else 'at least'} {self.low:,} and at most {self.high:,}"


Natural = Annotated[int, Between(0, 2**32 - 1)]
Count = Annotated[int, Between(1, 2**32 - 1)]
Size = Annotated[int, Between(1, 100_000)]
SizeOrZero = Annotated[int, Between(0, 100_000)]
Workers = Annotated[int, Between(0, 64)]
Fraction = Annotated[float, Between(0, 1)]
Decay = Annotated[float, Between(0, 0.9999)]
Rate = Annotated[float, Between(0, 1, above_low=True)]
Scale = Annotated[float, Between(0, 1_000_000)]
Offset = Annotated[float, Between(-1_000_000, 1_000_000)]
Exponent = Annotated[float, Between(-40, 40)]
Switch = tyro.conf.DisallowNone[bool | None]  # --flag, --no-flag, or left to the program

ACCEPTED: dict[type, Any] = {int: numbers.Integral, float: numbers.Real, Path: (str, os.PathLike), str: str}


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _conform(value: Any, hint: Any) -> Any:
    """`value` as a plain value of the type `hint`: a sweep may pass a str for a Path, or NumPy's numbers."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        value = _conform(value, parts[0])
        if limits := [limits for limits in parts if isinstance(limits, Between) and not limits.holds(value)]:
            raise ValueError(limits[0])
    elif origin in (typing.Union, types.UnionType) and parts[1:] == (type(None),):
        return None if value is None else _conform(value, parts[0])
    elif origin is Literal and value not in parts:
        raise ValueError(" or ".join(map(str, parts)))
    elif origin is tuple and ... not in parts:
        if not isinstance(value, Sequence) or len(value) != len(parts):
            raise ValueError(f"{len(parts)} values")
        return tuple(map(_conform, value, parts))
    elif hint is bool or hint in ACCEPTED:
        if not (value in (False, True) if hint is bool else isinstance(value, ACCEPTED[hint])):
            raise ValueError(f"of type {hint.__name__}")
        return hint(value)
    return value


def checked(cls: type, values: dict[str, Any]) -> dict[str, Any]:
    """Values for some of the fields of `cls`, each held to the field's type and range."""
    hints, result = typing.get_type_hints(cls, include_extras=True), {}
    for name, value in values.items():
        try:
            result[name] = _conform(value, hints[name])
        except ValueError as expected:
            raise UserError(f"{flag(name)} must be {expected}, not {value!r}") from None
    return result


def parse[T](cls: type[T], description: str | None = None, argv: Sequence[str] | None = None) -> T:
    """tyro.cli, with the ranges checked. Only the flags that were typed reach the constructor, so it can tell them apart."""
    values = vars(tyro.cli(cls, description=description, args=argv))
    typed = {word.split("=")[0].replace("_", "-") for word in (sys.argv[1:] if argv is None else argv)}
    hints = typing.get_type_hints(cls, include_extras=True)
    typed |= {flag(name) for name, hint in hints.items() if tyro.conf.Positional in typing.get_args(hint)}
    return cls(**checked(cls, {name: value for name, value in values.items() if {flag(name), flag(f"no_{name}")} & typed}))
