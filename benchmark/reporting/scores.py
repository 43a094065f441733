"""Finished runs, read from their folders, and the statistics of the paper's tables."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from benchmark.grid import variants as grid
from d4rl_tasks import UserError
from sajrip_utils import settings

LAST = 5  # evaluations that make a run's score
CHANGED, UNOFFICIAL = "†", "‡"
DEFINING = ("matching", "num_smooth_states", "sigma_bellman", "sigma_joint")  # with the actor, they tell the variants apart


@dataclass
class Run:
    folder: Path
    variant: str
    task: str
    result: dict[str, Any]
    curve: pd.DataFrame  # episodic_return and normalized_score, by step
    marks: str

    @property
    def has_score(self) -> bool:
        return self.result["normalized_score"] is not None


def paper_args(variant: str, task: str, seed: int) -> dict[str, Any]:
    script, changes = grid.VARIANTS[variant]
    return vars(script.Args(env_id=task, seed=seed, **changes))


def classify(result: dict[str, Any]) -> tuple[str, str]:
    """A run's variant and marks. A run with a name of its own keeps it; one without gets the variant that its flags make."""
    args, name = result["args"], result["args"]["exp_name"]
    papers = {
        variant: paper_args(variant, args["env_id"], args["seed"])
        for variant, (script, _) in grid.VARIANTS.items()
        if script.Actor.kind == result["actor"]
    }
    if name in {script.Args.exp_name for script in grid.SCRIPTS.values()}:
        name = next((variant for variant, paper in papers.items() if all(args[key] == paper[key] for key in DEFINING)), name)
    paper = papers.get(name)
    as_paper = paper and args["total_timesteps"] == paper["total_timesteps"] and not settings.differences(args, paper)
    return name, ("" if as_paper else CHANGED) + ("" if result["data"]["official"] else UNOFFICIAL)


def read_runs(root: Path) -> list[Run]:
    """Every finished run under `root` that has a score."""
    runs: dict[tuple, Run] = {}
    for path in sorted(root.rglob("result.json")):
        try:
            result = json.loads(path.read_text(encoding="utf-8"))
            if result.get("episodic_return") is None:  # the toy, or data without a simulator
                continue
            curve = pd.read_csv(path.with_name("progress.csv"), index_col="step")[["episodic_return", "normalized_score"]]
            curve = curve.astype(float).loc[: result["args"]["total_timesteps"]]
            if curve.empty or curve.index[-1] != result["args"]["total_timesteps"]:
                raise ValueError("progress.csv ends before the run did")
            variant, marks = classify(result)
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"cannot read the run in {path.parent}: {error}") from error
        key = variant, result["args"]["env_id"], result["args"]["seed"]
        if key in runs:
            raise UserError(f"{runs[key].folder} and {path.parent} are both {variant} on {key[1]} with seed {key[2]}; keep one")
        runs[key] = Run(path.parent, variant, key[1], result, curve, marks)
    return list(runs.values())


def by_cell(runs: list[Run], variants: list[str]) -> dict[tuple[str, str], list[Run]]:
    """The runs of each (task, variant), with the paper's tasks first and in its order."""
    cells: dict[tuple[str, str], list[Run]] = {}
    for run in sorted(runs, key=lambda run: ([*grid.TASKS, run.task].index(run.task), run.task)):
        if run.variant in variants:
            cells.setdefault((run.task, run.variant), []).append(run)
    return cells


def marks_of(runs: list[Run]) -> str:
    return "".join(mark for mark in (CHANGED, UNOFFICIAL) if any(mark in run.marks for run in runs))


def interquartile_mean(scores_by_task: list[np.ndarray]) -> tuple[float, float, float]:
    """The mean of the middle half of all runs' scores, and a 95% interval from resampling the seeds within each task."""

    def iqm(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
        return stats.trim_mean(np.concatenate(tasks, axis=axis), 0.25, axis=axis)

    if min(map(len, scores_by_task)) < 2:
        return float(iqm(*scores_by_task)), np.nan, np.nan
    resampled = stats.bootstrap(scores_by_task, iqm, n_resamples=2000, method="percentile", rng=np.random.default_rng(0))
    return float(iqm(*scores_by_task)), *map(float, resampled.confidence_interval)  # type: ignore[return-value]


def table(runs: list[Run], variants: list[str], raw: bool = False) -> pd.DataFrame:
    """A row for each cell; then each variant's `average`, `rank` and `iqm`, over the tasks that all the variants have."""
    paper = pd.read_csv(Path(__file__).with_name("paper_scores.csv"), index_col=["task", "variant"])
    cells, rows = by_cell(runs, variants), {}
    for key, cell in cells.items():
        unit = "normalized_score" if not raw and all(run.has_score for run in cell) else "episodic_return"
        values = np.concatenate([run.curve[unit].to_numpy()[-LAST:] for run in cell])
        rows[key] = {"unit": unit, "mean": values.mean(), "std": values.std(), "n": len(cell), "marks": marks_of(cell)}
        if unit == "normalized_score" and key in paper.index:
            rows[key] |= {"paper_mean": paper["mean"][key], "paper_std": paper["std"][key]}

    present = [variant for variant in variants if any(variant == name for _, name in cells)]
    scored = {key for key, row in rows.items() if row["unit"] == "normalized_score"}
    shared = [task for task in dict.fromkeys(task for task, _ in cells) if all((task, name) in scored for name in present)]
    if shared:
        means = np.array([[rows[task, variant]["mean"] for task in shared] for variant in present])
        for variant, mean, rank in zip(present, means.mean(axis=1), stats.rankdata(-means, axis=0).mean(axis=1), strict=True):
            common = {"n": len(shared), "marks": marks_of([run for task in shared for run in cells[task, variant]])}
            keys = [("average", variant)] if shared == grid.TASKS else [(task, variant) for task in shared]
            published = paper["mean"].reindex(keys).mean(skipna=False)
            finals = [
                np.array([run.curve["normalized_score"].iloc[-LAST:].mean() for run in cells[task, variant]]) for task in shared
            ]
            iqm = dict(zip(("mean", "low", "high"), interquartile_mean(finals), strict=True))
            rows["average", variant] = common | {"unit": "normalized_score", "mean": mean, "paper_mean": published}
            rows["rank", variant] = common | {"unit": "rank", "mean": rank}
            rows["iqm", variant] = common | {"unit": "normalized_score", **iqm}
    columns = ["task", "variant", "unit", "mean", "std", "low", "high", "n", "marks", "paper_mean", "paper_std"]
    return pd.DataFrame([{"task": task, "variant": variant, **row} for (task, variant), row in rows.items()], columns=columns)
