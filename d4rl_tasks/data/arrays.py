"""Reading the arrays of an HDF5 or .npz dataset: the key names in use, their types, shapes and values."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import psutil

from d4rl_tasks.errors import UserError

VECTORS = ("observations", "actions", "next_observations")
TERMINAL_KEYS = ("terminals", "terminations", "dones")
TIMEOUT_KEYS = ("timeouts", "truncations")
FLAGS = (*TERMINAL_KEYS, *TIMEOUT_KEYS, "episode_terminals")
KEYS = (*VECTORS, "rewards", *FLAGS)


class Stored(NamedTuple):
    """An array as its header describes it, and the call that reads it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]


def _hdf5_entry(node: Any, key: str) -> Stored:
    if not isinstance(node, h5py.Dataset):
        raise UserError(f"'{key}' is a group; store it as one array with a row per step")
    return Stored(node.shape or (), node.dtype, lambda: node[()])


def _npz_entry(archive: Any, key: str) -> Stored:
    with archive.zip.open(f"{key}.npy") as member:
        first_version = np.lib.format.read_magic(member) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(member)
    return Stored(shape, dtype, lambda: archive[key])


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, Stored]]:
    """The file's arrays that we have a use for, unread. The format is told from the contents, not the name."""
    if not path.is_file():
        raise UserError("it is a folder, not a file" if path.is_dir() else "no such file")
    try:
        if h5py.is_hdf5(path):
            with h5py.File(path, "r") as file:
                yield {key: _hdf5_entry(file[key], key) for key in KEYS if key in file}
        elif zipfile.is_zipfile(path):
            with np.load(path, allow_pickle=False) as archive:
                yield {key: _npz_entry(archive, key) for key in KEYS if key in archive}
        else:
            raise UserError("not a complete HDF5 or .npz file" if path.stat().st_size else "the file is empty")
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"the file is truncated, damaged or unreadable ({error})") from error


def in_memory(arrays: Mapping[str, np.ndarray]) -> dict[str, Stored]:
    """The same view of arrays that another library has read."""
    return {key: Stored(array.shape, array.dtype, array.view) for key, array in arrays.items() if key in KEYS}


def check_headers(stored: Mapping[str, Stored]) -> None:
    """Refuse all that can be refused without reading the data."""
    for names in (("observations",), ("actions",), ("rewards",), TERMINAL_KEYS):
        if not any(name in stored for name in names):
            raise UserError(f"no {' or '.join(map(repr, names))} array at the top level")
    for key, (shape, dtype, _) in stored.items():
        if dtype.hasobject:
            raise UserError(f"'{key}' holds pickled or ragged objects, which are never loaded; save it as a numeric array")
        if dtype.kind not in "biuf":
            raise UserError(f"'{key}' has type {dtype}, not numbers")
        if len(shape) not in (1, 2) or 0 in shape[1:] or (key not in VECTORS and shape[1:] not in ((), (1,))):
            raise UserError(f"'{key}' has shape {shape}; expected {'(rows, size)' if key in VECTORS else '(rows,)'}")
        if shape[0] != (rows := stored["observations"].shape[0]):
            raise UserError(f"'{key}' has {shape[0]:,} rows, but 'observations' has {rows:,}")
    if rows == 0:
        raise UserError("'observations' has no rows")
    if stored["actions"].dtype.kind != "f":
        raise UserError(f"'actions' has type {stored['actions'].dtype}: discrete actions are not supported")
    # At the peak we hold every array as float32, the next states, and the largest array once more as it is stored.
    needed = 4 * (sum(math.prod(array.shape) for array in stored.values()) + math.prod(stored["observations"].shape))
    needed += max(math.prod(array.shape) * array.dtype.itemsize for array in stored.values())
    if needed > (available := psutil.virtual_memory().available):
        raise UserError(
            f"'observations' has {rows:,} rows, which need {needed / 1e9:,.1f} GB to load; {available / 1e9:,.1f} GB is free"
        )


def first_row(bad: np.ndarray) -> int:
    """The first row in which the mask is set."""
    return int(np.unravel_index(bad.argmax(), bad.shape)[0])


def read_arrays(stored: Mapping[str, Stored]) -> dict[str, np.ndarray]:
    """Finite float32 vectors [rows, size] and rewards [rows], and boolean flags [rows], under the file's own keys."""
    check_headers(stored)
    arrays = {}
    for key, (shape, _, read) in stored.items():
        with np.errstate(over="ignore"):  # too large for float32 becomes infinity, refused below
            array = np.ascontiguousarray(read(), np.float32).reshape((shape[0], -1) if key in VECTORS else shape[0])
        bad = (array != 0) & (array != 1) if key in FLAGS else ~np.isfinite(array)
        if bad.any():
            expected = "0 or 1" if key in FLAGS else "a finite float32 number"
            raise UserError(f"'{key}' row {first_row(bad)} holds {array.flat[bad.argmax()]:g}, not {expected}")
        arrays[key] = array.astype(bool) if key in FLAGS else array
    return arrays
