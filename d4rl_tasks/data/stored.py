"""Opening an HDF5 or .npz file: the names, shapes and types of its arrays, before any is read."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from d4rl_tasks.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".gz", ".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".ods")
TABLE_ADVICE = """it is a table. Make a dataset of it first, and pass that:
    python -m d4rl_tasks.from_table FILE... --observations COL... --actions COL... --reward COL \\
        [--episode COL] [--time COL] [--terminal COL] [--timeout COL] --output log.npz"""


class Stored(NamedTuple):
    """An array as its header describes it, and the call that reads it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]


def _hdf5_entries(group: Any, prefix: str = "") -> dict[str, Stored]:
    entries = {}
    for name, node in group.items():
        if isinstance(node, h5py.Dataset):
            entries[prefix + name] = Stored(node.shape or (), node.dtype, partial(node.__getitem__, ()))
        elif node is not None and prefix.count("/") < 3 and len(entries) < 100:  # of groups, enough to show in a message
            entries |= _hdf5_entries(node, f"{prefix}{name}/") if isinstance(node, h5py.Group) else {}
    return entries


def _npz_entry(archive: Any, key: str) -> Stored:
    with archive.zip.open(f"{key}.npy") as member:
        first_version = np.lib.format.read_magic(member) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(member)
    return Stored(shape, dtype, lambda: archive[key])


def _join_episodes(stored: dict[str, Stored]) -> dict[str, Stored]:
    """d3rlpy 2 dumps `observations_0`, `actions_0`, `rewards_0`, `terminated_0` and so on, a set for each episode."""
    if "terminated_0" not in stored or "num_episodes" not in stored or "observations_0" not in stored:
        return stored
    episodes = range(int(stored["num_episodes"].read()))
    lengths = [stored[f"observations_{i}"].shape[0] for i in episodes]

    def joined(key: str) -> Stored:
        parts = [stored[f"{key}_{i}"] for i in episodes]
        if [part.shape[0] for part in parts] != lengths:
            raise UserError(f"the '{key}' of an episode are not as many as its 'observations'")
        return Stored((sum(lengths), *parts[0].shape[1:]), parts[0].dtype, lambda: np.concatenate([p.read() for p in parts]))

    last = np.zeros(sum(lengths), bool)
    last[np.cumsum(lengths) - 1] = True
    terminated = last & np.repeat([bool(stored[f"terminated_{i}"].read()) for i in episodes], lengths)
    flags = in_memory({"terminated": terminated, "truncated": last & ~terminated})
    return {key: joined(key) for key in ("observations", "actions", "rewards")} | flags


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, Stored]]:
    """The file's arrays, unread. HDF5 and .npz are told from the contents, not the name."""
    if not path.is_file():
        raise UserError("it is a folder, and not that of a Minari dataset" if path.is_dir() else "no such file")
    try:
        if h5py.is_hdf5(path):
            with h5py.File(path, "r") as file:
                yield _join_episodes(_hdf5_entries(file))
        elif path.suffix.lower() in TABLE_SUFFIXES and not path.name.lower().endswith((".hdf5.gz", ".h5.gz", ".pkl.gz")):
            raise UserError(TABLE_ADVICE)
        elif zipfile.is_zipfile(path):
            with np.load(path, allow_pickle=False) as archive:
                names = archive.zip.namelist()
                if not (keys := [name.removesuffix(".npy") for name in names if name.endswith(".npy")]):
                    raise UserError(f"it is a zip archive with no NumPy arrays in it, only {', '.join(names[:5])}")
                yield {key: _npz_entry(archive, key) for key in keys}
        else:
            raise UserError("not a complete HDF5 or .npz file" if path.stat().st_size else "the file is empty")
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"the file is truncated, damaged or unreadable ({error})") from error


def in_memory(arrays: Mapping[str, np.ndarray]) -> dict[str, Stored]:
    """The same view of arrays that have been read."""
    return {key: Stored(array.shape, array.dtype, array.view) for key, array in arrays.items()}
