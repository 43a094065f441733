"""Turn CSV, Parquet or xlsx tables, with a row for each step, into a dataset for --dataset-path.

    python -m d4rl_tasks.from_table log.csv --observations level temperature --actions valve --reward reward \\
        --episode unit --time timestamp --output log.npz
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pandas as pd
import tyro

from d4rl_tasks.data import cells, filler
from d4rl_tasks.data.arrays import ROLES, read_log
from d4rl_tasks.data.stored import in_memory
from d4rl_tasks.data.tables import read_table
from d4rl_tasks.data.transitions import user_steps
from d4rl_tasks.errors import UserError, naming, plain_errors

GAP = 1.5  # median steps
Column = Annotated[str | None, tyro.conf.arg(metavar="COL")]
Columns = Annotated[list[str], tyro.conf.arg(metavar="COL...")]


@dataclass
class Args:
    files: Annotated[tyro.conf.Positional[list[Path]], tyro.conf.arg(metavar="FILE...")]
    """the tables"""
    observations: Columns
    """the state's columns, in the order that the policy will take them; by number, from 0, if there is no header"""
    actions: Columns
    """the columns of the action that was taken in that state"""
    reward: Annotated[str, tyro.conf.arg(metavar="COL")]
    """the column of the reward for that action"""
    output: Path
    """the .npz file to write; it must not exist"""
    episode: Column = None
    """the column that names each row's episode or unit"""
    time: Column = None
    """the column of dates, times or step numbers; without it, rows are taken in the file's order"""
    terminal: Column = None
    """the column that is true where nothing follows, so that the future is worth 0"""
    timeout: Column = None
    """the column that is true where an episode was only cut short"""
    missing: Annotated[tuple[str, ...], tyro.conf.arg(metavar="VALUE...")] = ()
    """texts or numbers that stand for an empty cell"""
    decimal: Annotated[Literal[".", ","] | None, tyro.conf.arg(metavar="MARK")] = None
    """the decimal mark, . or , where the numbers leave it open"""
    time_format: Annotated[str | None, tyro.conf.arg(metavar="FORMAT")] = None
    """the strptime format of --time, where the dates leave it open"""
    as_is: bool = False
    """take the rows as they are: look for no sentinels, lost readings, unmarked resets or interleaved units"""


class Rows(NamedTuple):
    """The rows of all the files, as they come."""

    values: dict[str, np.ndarray]  # (rows, size) for each column of numbers
    keys: pd.DataFrame  # file, row, episode and time

    def place(self, row: int, args: Args) -> str:
        return f"{args.files[self.keys['file'].iloc[row]]}: row {self.keys['row'].iloc[row]}"


def _stack(name: str, parts: list[np.ndarray]) -> np.ndarray:
    sizes = {part.shape[1] for part in parts if not np.isnan(part).all()}
    if len(sizes) != 1:
        raise UserError(f"column {name!r} " + (f"holds lists of {min(sizes)} and of {max(sizes)}" if sizes else "has no values"))
    return np.vstack([np.broadcast_to(part, (len(part), *sizes)) for part in parts])


def read_rows(args: Args) -> Rows:
    numeric = list(dict.fromkeys(filter(None, [*args.observations, *args.actions, args.reward, args.terminal, args.timeout])))
    labels = [name for name in dict.fromkeys([args.episode, args.time]) if name and name not in numeric]
    parts: dict[str, list[np.ndarray]] = {name: [] for name in numeric}
    keys, given = [], args.decimal is not None
    for number, path in enumerate(args.files):
        with naming(path):
            for table, decimal in read_table(path.expanduser(), numeric + labels, labels, args.decimal):
                for name in numeric:
                    parts[name].append(cells.numbers(table[name], decimal, given, args.missing))
                for name in filter(None, (args.terminal, args.timeout)):
                    if (bad := (parts[name][-1] * (parts[name][-1] - 1) != 0) & ~np.isnan(parts[name][-1])).any():
                        raise cells.refusal(table[name], bad.any(axis=1), "true, false, 1 or 0")
                named = {"episode": table[args.episode] if args.episode else 0, "time": table[args.time] if args.time else 0}
                keys.append(pd.DataFrame({"file": number, "row": table.index, **named}, table.index))
    with naming(", ".join(map(str, args.files))):
        if not sum(map(len, keys)):
            raise UserError("the table has no rows")
        joined = pd.concat(keys)
        joined["episode"] = cells.ranks(joined["episode"])
        joined["time"] = cells.times(joined["time"].rename(args.time), decimal, given, args.time_format)
        for label, empty in (args.episode, joined["episode"] < 0), (args.time, joined["time"].isna()):
            if empty.all():
                raise UserError(f"column {label!r} has no values")
        values = {name: _stack(name, parts.pop(name)) for name in numeric}
        for name in filter(None, (args.reward, args.terminal, args.timeout)):
            if values[name].shape[1] > 1:
                raise UserError(f"column {name!r} holds lists of {values[name].shape[1]}, where one value is needed")
    return Rows(values, joined.reset_index(drop=True))


def _refuse_totals(rows: Rows, args: Args) -> None:
    for start, stop in rows.keys.index.to_series().groupby(rows.keys["file"]).agg(["min", "max"]).to_numpy():
        columns = [rows.values[name][start : stop + 1, 0] for name in (*args.observations, *args.actions, args.reward)]
        totals = [np.nansum(c[:-1], dtype=np.float64) for c in columns]
        alike = [np.isclose(c[-1], total, 1e-3, 0) and c[-1] not in c[:-1] for c, total in zip(columns, totals, strict=True)]
        if stop - start > 3 and sum(alike) > len(alike) / 2:
            raise UserError(f"{rows.place(stop, args)} holds the columns' totals; delete it")


def _sentinel_rows(rows: Rows, complete: np.ndarray, args: Args) -> np.ndarray:
    found, numbers = np.zeros_like(complete), np.flatnonzero(complete)
    terminals = rows.values[args.terminal][complete, 0] == 1 if args.terminal else None
    for role, names in ("observations", args.observations), ("actions", args.actions), ("rewards", [args.reward]):
        for name in names:
            values = rows.values[name][complete]
            for column, odd, sure in filler.sentinels(values, role, terminals if role == "rewards" else None):
                if not sure:
                    value = str(values[odd[0], column])
                    raise UserError(
                        f"{rows.place(numbers[odd[0]], args)} holds {value} in column {name!r}, which looks like a code for no "
                        f"value. If it is one, give --missing {value}. If it is data, give --as-is"
                    )
                found[numbers[odd]] = True
    return found


def _in_order(rows: Rows, args: Args) -> tuple[np.ndarray, np.ndarray, int]:
    """The rows by episode and time; whether each is followed by its next step; and the number of gaps in time."""
    placed = (rows.keys["episode"] >= 0) & rows.keys["time"].notna()
    keys = rows.keys.assign(lost=(~placed).cumsum())[placed]
    keys["start"] = keys.groupby(["episode", "file"])["time"].transform("min")  # files may overlap, each with its own clock
    order = np.lexsort([keys[key] for key in ("time", "file", "start", "episode")])
    index, episode, file, time, lost = (
        keys.reset_index()[key].to_numpy()[order] for key in ("index", "episode", "file", "time", "lost")
    )
    same_episode, same_file = np.diff(episode) == 0, np.diff(file) == 0
    if not args.time:  # a row with no episode may belong to any
        return index, np.append(same_episode & same_file & (np.diff(lost) == 0), False)[: len(index)], 0
    steps = np.diff(time)
    twins = np.flatnonzero(same_episode & same_file & (steps == 0))
    for values in rows.values.values():
        a, b = values[index[twins]], values[index[twins + 1]]
        if (differ := ((a != b) & ~(np.isnan(a) & np.isnan(b))).any(axis=1)).any():
            first, second = index[twins[differ.argmax()] :][:2]
            raise UserError(
                f"{rows.place(first, args)} and row {rows.keys['row'].iloc[second]} differ, at the same {args.time!r}. "
                "If they belong to different units or episodes, name that column with --episode. If the clock is coarse, or was "
                "put back, export finer times with their UTC offset, or leave out --time"
            )
    within = steps[same_episode & same_file & (steps > 0)]
    step = np.median(within) if len(within) else 0
    gaps = same_episode & (steps > GAP * step)
    follows = np.append(same_episode & ~gaps & (same_file | (steps > step / GAP)), False)[: len(index)]
    return np.delete(index, twins), np.delete(follows, twins), int(gaps.sum())


def _names(rows: Rows, columns: list[str]) -> list[str]:
    sizes = {name: rows.values[name].shape[1] for name in columns}
    return [name if sizes[name] == 1 else f"{name}[{i}]" for name in columns for i in range(sizes[name])]


def to_arrays(rows: Rows, args: Args) -> tuple[dict[str, np.ndarray], dict[str, int], int]:
    """The dataset's arrays, the rows dropped for each cause, and the number of gaps in time."""
    complete = (rows.keys["episode"] >= 0).to_numpy() & rows.keys["time"].notna().to_numpy()
    placed = int(complete.sum())
    for values in rows.values.values():
        complete &= ~np.isnan(values).any(axis=1)
    if not complete.any():
        raise UserError("every row has an empty cell in one of the chosen columns")
    coded = np.zeros_like(complete)
    if not args.as_is:
        _refuse_totals(rows, args)
        coded = _sentinel_rows(rows, complete, args)
    order, follows, gaps = _in_order(rows, args)
    good = (complete & ~coded)[order]
    dropped = {"empty-cell": int((~complete).sum()), "sentinel": int(coded.sum()), "repeated": placed - len(order)}
    last, order = ~(follows & np.append(good[1:], False))[good], order[good]

    terminals, timeouts = (
        rows.values[name][order, 0] == 1 if name else np.zeros_like(last) for name in (args.terminal, args.timeout)
    )
    if ROLES.get(str(args.terminal).lower()) != "terminated" and terminals[timeouts].all():  # it marks ends of both kinds
        terminals &= ~timeouts
    episodes = rows.keys["episode"]
    unmixed = episodes.diff().ne(0).sum() == episodes.nunique() > 1  # shuffling would have mixed the episodes
    arrays = {
        "observations": np.hstack([rows.values[name][order] for name in args.observations]),
        "actions": np.hstack([rows.values[name][order] for name in args.actions]),
        "rewards": rows.values[args.reward][order, 0],
        "terminals": terminals,
        "timeouts": (timeouts | last) & ~terminals,
        "observation_names": np.array(_names(rows, args.observations)),
        "action_names": np.array(_names(rows, args.actions)),
        "in_order": np.array(bool(args.time or unmixed)),
        "as_is": np.array(args.as_is),
    }
    return arrays, dropped, gaps


def describe(arrays: dict[str, np.ndarray], dropped: dict[str, int], gaps: int, reward: str) -> str:
    """Put the arrays through the checks that training will make, and say what they hold."""
    with naming("the rows, once in order and counted from 0"):
        steps = user_steps(read_log(in_memory(arrays)), horizon=None)
    if not steps.kept.any():
        raise UserError("no row is followed by another of its episode; check --episode, --time and --timeout")
    counts = {cause: count for cause, count in (dropped | steps.dropped).items() if count}
    lines = [
        f"episodes: {steps.ends.last.sum():,} ({steps.ends.terminals.sum():,} end in a terminal, {gaps:,} at a gap in time)",
        f"rows: {steps.usable.sum():,} kept, {sum(counts.values()):,} dropped"
        + (f" ({', '.join(f'{count:,} {cause}' for cause, count in counts.items())})" if counts else ""),
        f"transitions: {steps.kept.sum():,}",
    ]
    for role, names in ("observation", arrays["observation_names"]), ("action", arrays["action_names"]), ("reward", [reward]):
        ranges = filler.extremes(arrays[f"{role}s"].reshape(-1, len(names))).T
        lines += [f"{role} {name}: {low:g} to {high:g}" for name, (low, high) in zip(names, ranges, strict=True)]
    return "\n".join(lines)


def convert(args: Args) -> None:
    output = args.output.expanduser()
    if output.suffix.lower() != ".npz":
        raise UserError(f"--output {output} must end in .npz")
    if output.exists():
        raise UserError(f"{output} exists, and is never overwritten; choose another --output")
    if not (args.files and args.observations and args.actions):
        raise UserError("give at least one file, one column after --observations and one after --actions")
    if len({path.expanduser().resolve() for path in args.files}) < len(args.files):
        raise UserError("a file is given twice")
    arrays, dropped, gaps = to_arrays(read_rows(args), args)
    summary = describe(arrays, dropped, gaps, args.reward)
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("xb") as file:
        try:
            np.savez(file, allow_pickle=False, **arrays)
        except BaseException:
            output.unlink()
            raise
    print(f"{summary}\nwrote {output}")


def main() -> None:
    with plain_errors():
        convert(tyro.cli(Args, description=__doc__, config=(tyro.conf.FlagCreatePairsOff,)))


if __name__ == "__main__":
    main()
