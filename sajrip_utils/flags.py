"""Types for command-line flags that know their range, and a parser that holds users to it."""

import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import tyro

from d4rl_tasks.errors import UserError


@dataclass(frozen=True)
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
Workers = Annotated[int | None, Between(0, 64)]
Fraction = Annotated[float, Between(0, 1)]
Rate = Annotated[float, Between(0, 1, above_low=True)]
Scale = Annotated[float, Between(0, 1_000_000)]
Exponent = Annotated[float | None, Between(-40, 40)]
Switch = tyro.conf.DisallowNone[bool | None]  # --flag, --no-flag, or left to the program


def parse[T](cls: type[T], description: str | None = None, argv: Sequence[str] | None = None) -> T:
    """tyro.cli, and then a check of each value against the range in its type."""
    args = tyro.cli(cls, description=description, args=argv)
    for name, hint in typing.get_type_hints(cls, include_extras=True).items():
        value = getattr(args, name)
        for limits in getattr(hint, "__metadata__", ()):
            if isinstance(limits, Between) and value is not None and not limits.holds(value):
                raise UserError(f"{flag(name)} must be {limits}, not {value}")
    return args


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")
