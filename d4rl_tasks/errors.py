"""Errors that the user can put right, shown without a traceback."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Bad input or surroundings. The message names the cause and, where there is one, the way round."""


@contextmanager
def naming(source: object, advice: str = "") -> Iterator[None]:
    """Say in a UserError which file it is about."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: {error}\n{advice}".rstrip()) from error


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn a UserError, or a refusal by the operating system, into its message and exit status 1."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
