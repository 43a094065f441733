"""The known task ids: D4RL's 63, from catalog.csv, and the generated ones."""

import csv
import difflib
from dataclasses import dataclass, replace
from pathlib import Path

from d4rl_tasks.errors import UserError

PENDULUM = "pendulum-random-generated"


@dataclass(frozen=True)
class Entry:
    id: str
    horizon: int
    reference: tuple[float, float] | None = None  # the returns that score 0 and 100
    url: str | None = None  # None for generated data
    sha256: str | None = None
    in_paper: bool = False

    @property
    def family(self) -> str:
        return self.id.split("-")[0]

    @property
    def file_name(self) -> str:
        return self.url.rsplit("/", 1)[1] if self.url else f"{self.id}.hdf5"


def _read_catalog() -> dict[str, Entry]:
    with Path(__file__).with_name("catalog.csv").open(encoding="utf-8") as file:
        entries = {
            row["id"]: Entry(
                id=row["id"],
                horizon=int(row["max_episode_steps"]),
                reference=(float(row["ref_min"]), float(row["ref_max"])),
                url=row["url"],
                sha256=row["sha256"] or None,
                in_paper=row["in_paper"] == "1",
            )
            for row in csv.DictReader(file)
        }
    entries[PENDULUM] = Entry(PENDULUM, horizon=200)
    for layout in ("umaze", "medium", "large"):
        name = f"maze2d-{layout}-generated"
        entries[name] = replace(entries[f"maze2d-{layout}-v1"], id=name, url=None, sha256=None, in_paper=False)
    return entries


CATALOG = _read_catalog()


def unknown_id(env_id: str, others: tuple[str, ...] = ()) -> UserError:
    nearest = difflib.get_close_matches(env_id, [*CATALOG, *others], n=3, cutoff=0)
    return UserError(f"unknown --env-id {env_id!r}. The nearest known ids: {', '.join(nearest)}")


def owner(sha256: str) -> str | None:
    """The id whose official file has this hash."""
    return next((entry.id for entry in CATALOG.values() if entry.sha256 == sha256), None)
