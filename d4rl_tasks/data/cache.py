"""D4RL's cache folder, and filling it: by download for D4RL's ids, by simulation for the generated ones."""

import os
from pathlib import Path

import pooch
from filelock import FileLock

from d4rl_tasks.data import generate
from d4rl_tasks.data.arrays import check_headers
from d4rl_tasks.data.catalog import Entry, owner
from d4rl_tasks.data.stored import open_arrays
from d4rl_tasks.errors import UserError
from d4rl_tasks.files import replacing, sha256

V2_MIRROR = "https://huggingface.co/datasets/imone/D4RL/resolve/main"
RETRIES = 2  # of each URL


def cached_path(entry: Entry) -> Path:
    return Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser() / entry.file_name


def urls(entry: Entry) -> list[str]:
    """Where to download from, in order. A mirror named in $D4RL_MIRROR is the only place asked."""
    if mirror := os.environ.get("D4RL_MIRROR"):
        return [f"{mirror.rstrip('/')}/{entry.file_name}"]
    return [str(entry.url), *([f"{V2_MIRROR}/{entry.file_name}"] if entry.id.endswith("-v2") else [])]


def way_round(entry: Entry) -> str:
    """What to do about a cached file that is missing or cannot be used."""
    if not entry.url:
        return f"Delete {cached_path(entry)} and it will be generated again."
    return f"Put a good copy of {entry.url} at {cached_path(entry)}, or pass one with --dataset-path."


def checked_hash(path: Path, entry: Entry) -> str:
    """The file's SHA-256. Files saved under another id's name are in circulation."""
    digest = sha256(path)
    if (actual := owner(digest)) not in (None, entry.id):
        raise UserError(f"by its SHA-256 this is the file of {actual}, not of {entry.id}")
    return digest


def _download(entry: Entry, path: Path) -> None:
    failures = []
    for url in urls(entry):
        try:
            with replacing(path) as scratch:
                scratch.unlink(missing_ok=True)  # pooch would take what a killed process left for the whole file
                source = pooch.Pooch(path.parent, "", {scratch.name: None}, {scratch.name: url}, retry_if_failed=RETRIES)
                source.fetch(scratch.name, downloader=pooch.HTTPDownloader(progressbar=True, timeout=30))
                with open_arrays(scratch) as stored:
                    check_headers(stored)
                checked_hash(scratch, entry)
            return
        except (OSError, ValueError, UserError) as error:  # the errors of `requests` are OSErrors
            failures.append(f"  {url}: {str(error)[:160]}")
    raise UserError("\n".join([f"could not download {entry.id}", *failures, way_round(entry)]))


def fetch(entry: Entry) -> Path:
    """The id's file, made first if need be. A file that is there already is never replaced."""
    path = cached_path(entry)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if path.exists():  # another process made it while we waited
                return path
            if entry.url:
                _download(entry, path)
            else:
                with replacing(path) as scratch:
                    generate.save(scratch, generate.generate(entry.id))
    return path
