"""Where a task's data comes from: the user's file, Minari, the `d4rl` package, or D4RL's cache."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from d4rl_tasks.data import cache, minari_source
from d4rl_tasks.data.arrays import Log, read_log
from d4rl_tasks.data.catalog import Entry
from d4rl_tasks.data.stored import in_memory, open_arrays


@dataclass(frozen=True)
class Source:
    path: Path
    origin: str  # as far as it is known before the file is hashed
    arrays: Callable[[], Mapping[str, np.ndarray]] | None = None  # where another library reads the file
    advice: str = ""  # what to do if it cannot be read

    def read(self) -> Log:
        if self.arrays:
            return read_log(in_memory(self.arrays()))
        with open_arrays(self.path) as stored:
            return read_log(stored)


def from_path(path: Path) -> Source:
    if folder := minari_source.data_folder(path):
        dataset = minari_source.Dataset(folder)
        return Source(dataset.path, "custom", dataset.arrays)
    return Source(path, "custom")


def from_catalog(entry: Entry) -> Source:
    return Source(cache.fetch(entry), "unverified" if entry.url else "generated", advice=cache.way_round(entry))
