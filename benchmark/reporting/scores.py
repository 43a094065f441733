"""Runs read from their folders: what each one is, whether it counts, and which are seeds of one setting."""

import functools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmark.grid import variants as grid
from benchmark.grid.jobs import bears_on_result
from sajrip_utils import settings

LAST = 5  # evaluations that make a run's score
CHANGED, UNOFFICIAL, OTHER_SCRIPT = "†", "‡", "§"
MARKS = {
    CHANGED: "shortened, or other settings than the paper's",
    UNOFFICIAL: "not D4RL's official file",
    OTHER_SCRIPT: "not this checkout's script",
}
DEFINING = ("matching", "num_smooth_states", "sigma_bellman", "sigma_joint")  # with the actor, they tell the variants apart
FIRST_RELEASE = "0.1.0"  # its runs hold no hash of their script, and count as the present script's

_present_hash = functools.cache(settings.script_hash)


@dataclass
class Run:
    folder: Path
    problem: str = ""  # why the run is left out; the other fields may then be empty
    result: dict[str, Any] = field(default_factory=dict)
    curve: pd.DataFrame = field(default_factory=pd.DataFrame)  # progress.csv, by step
    task: str = ""
    data: str = ""  # the hash of the transitions
    variant: str = ""
    script: str = ""  # the start of its hash
    setting: dict[str, Any] = field(default_factory=dict)  # everything but the task, data and seed that bears on the result
    changes: int = 0  # flags that differ from the paper's
    marks: str = ""

    @property
    def unit(self) -> str | None:
        """The column of `curve` that scores the run; None without a simulator."""
        return next((unit for unit in ("normalized_score", "episodic_return") if self.result[unit] is not None), None)

    @property
    def q_term_ran(self) -> bool:
        args = self.result["args"]
        return self.result.get("q_term_ran", args["total_timesteps"] > args.get("warm_start_steps", 0))


def paper_args(variant: str, task: str, seed: int) -> dict[str, Any]:
    script, changes = grid.VARIANTS[variant]
    return settings.as_plain_values(script.Args(env_id=task, seed=seed, recipe="paper", **changes))


def _variant(actor: str, args: dict[str, Any]) -> tuple[str, int]:
    """A run with a name of its own keeps it; one without gets the variant that its flags make. Also its changes to that."""
    name, unnamed = args["exp_name"], args["exp_name"] in {script.Args.exp_name for script in grid.SCRIPTS.values()}
    if args.get("recipe") != "paper":
        return (args.get("recipe", name) if unnamed or name in grid.VARIANTS else name), 1
    for variant, (script, _) in grid.VARIANTS.items():
        if script.Actor.kind == actor and (unnamed or variant == name):
            paper = paper_args(variant, args["env_id"], args["seed"])
            if variant == name or all(args[key] == paper[key] for key in DEFINING):
                own_flags = args.keys() - paper.keys()  # those that a changed script has added
                shortened = args["total_timesteps"] != paper["total_timesteps"]
                return variant, len(settings.differences(args, paper)) + len(own_flags) + shortened
    return (f"{name} ({actor})" if name in grid.VARIANTS else name), 1


def read_run(folder: Path) -> Run | None:
    """The run in `folder`, or what is wrong with it. None for the toy's folder."""
    try:
        if not (folder / "result.json").exists():
            return Run(folder, "unfinished")
        result = json.loads((folder / "result.json").read_text(encoding="utf-8"))
        if "models" in result:
            return None
        if result["format_version"] > 2:
            return Run(folder, f"a later release is needed to read its format, {result['format_version']}")
        if result.get("simulator_fault"):
            return Run(folder, f"its simulator failed: {result['simulator_fault']}")
        return _finished(folder, result)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        return Run(folder, f"damaged: {'it lacks ' * isinstance(error, KeyError)}{error}")


def _finished(folder: Path, result: dict[str, Any]) -> Run:
    script = grid.SCRIPTS.get(result["actor"])  # None for another library's method
    args = result["args"] = settings.completed(result["args"]) if script else result["args"]
    curve = pd.read_csv(folder / "progress.csv", index_col="step", dtype=float).loc[: args["total_timesteps"]]
    if curve.empty or curve.index[-1] != args["total_timesteps"]:
        raise ValueError("progress.csv ends before the run did")
    run = Run(folder, "", result, curve, args["env_id"], result["data"]["transitions_sha256"])
    if run.unit and not np.isfinite(curve[[run.unit, "episodic_return"]].to_numpy()[-LAST:]).all():
        raise ValueError("one of its last scores in progress.csv is not a number")
    if missing := {"device"} - result.keys() | {"path", "rows", "origin", "episodic_return"} - result["data"].keys():
        raise KeyError(min(missing))

    run.variant, run.changes = _variant(result["actor"], args)
    run.script = FIRST_RELEASE if result["format_version"] == 1 else (result["script_sha256"] or "unknown")[:8]
    other_script = bool(script) and run.script not in (FIRST_RELEASE, (_present_hash(script) or "")[:8])
    run.marks = CHANGED * bool(run.changes) + UNOFFICIAL * (not result["data"]["official"]) + OTHER_SCRIPT * other_script
    run.setting = {"name": run.variant, "actor": result["actor"], "script": run.script if other_script else "present"}
    run.setting |= {name: args[name] for name in args if bears_on_result(name)}
    del run.setting["env_id"], run.setting["seed"]
    return run


def _cell(run: Run) -> tuple[str, str, str]:
    return run.task, run.data, json.dumps(run.setting, sort_keys=True)


def _walk(root: Path) -> Iterator[Run | None]:
    """Look into each folder once, however many links lead to it."""
    seen = set(map(str, root.resolve().parents))  # a link to one of these would bring in every run beside the root
    errors: list[OSError] = []
    for folder, folders, files in os.walk(root, followlinks=True, onerror=errors.append):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        if {"result.json", "progress.csv", "checkpoint.pt"} & set(files):
            yield read_run(Path(folder))
        else:
            yield from (Run(path, "a link that leads nowhere") for name in files if not (path := Path(folder, name)).exists())
    yield from (Run(Path(error.filename), str(error.strerror)) for error in errors)


def read_runs(root: Path) -> list[Run]:
    """Every run under `root`. Those that cannot count say why in `problem`."""
    runs = list(filter(None, _walk(root)))
    first: dict[tuple, Run] = {}
    for run in runs:
        if not run.problem and first.setdefault(key := (_cell(run), run.result["args"]["seed"]), run) is not run:
            run.problem = f"the same settings, data and seed as {first[key].folder}, which is counted"
    return runs


def pooled(runs: list[Run]) -> list[list[Run]]:
    """The runs that count, in groups that differ in nothing but the seed. The paper's tasks come first, in its order."""
    cells: dict[tuple, list[Run]] = {}
    for run in sorted(runs, key=lambda run: ([*grid.TASKS, run.task].index(run.task), run.task)):
        if not run.problem:
            cells.setdefault(_cell(run), []).append(run)
    return list(cells.values())


def last(cell: list[Run], column: str) -> np.ndarray:
    """(seeds, evaluations): the values that make each run's score."""
    return np.array([run.curve[column].to_numpy()[-LAST:] for run in cell])


def marks_of(runs: list[Run]) -> str:
    return "".join(mark for mark in MARKS if any(mark in run.marks for run in runs))


def smoothed(run: Run, column: str) -> pd.Series:
    """What the score would have been had the run ended at each evaluation."""
    return run.curve[column].rolling(LAST, min_periods=1).mean()
