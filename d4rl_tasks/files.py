"""Writing a file whole or not at all, hashing one, and naming a folder."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from d4rl_tasks.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has ended well and the bytes are on disk."""
    scratch = path.with_name(f".partial-{path.name}")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_whole(path: Path, contents: bytes) -> None:
    try:
        with replacing(path) as scratch:
            scratch.write_bytes(contents)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Its earlier contents, if any, are intact.") from error


def folder_name(text: str) -> str:
    """An id such as `D4RL/door/human-v2` or `my_module:MyEnv-v0` as one part of a path."""
    return re.sub(r"[/\\:]", "-", text)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
