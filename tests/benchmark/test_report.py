"""The report's numbers, against ones worked out by hand, and Figure 3."""

import json
import math

import numpy as np
import pandas as pd
import pytest

import sajrip_gaussian_ablation
from benchmark import figure3, report
from benchmark.baselines.synthetic import random_arrays
from benchmark.grid import variants as grid
from benchmark.reporting import scores
from d4rl_tasks import UserError

HOPPER, PEN, DOOR = "hopper-medium-v0", "pen-expert-v0", "door-expert-v0"


def store(root, variant, task, seed, last_five, official=True, **changes):
    """A finished run whose early evaluations, at 999, must not count."""
    args = scores.paper_args(variant, task, seed) | {"exp_name": variant} | changes
    folder = root / args["exp_name"] / task / str(seed)
    folder.mkdir(parents=True)
    values = np.array([999, 999, *np.broadcast_to(last_five, 5)], float)
    steps = args["total_timesteps"] + np.arange(-6, 1)
    pd.DataFrame({"step": steps, "episodic_return": 10 * values, "normalized_score": values}).to_csv(
        folder / "progress.csv", index=False
    )
    data = {"official": official, "origin": "official", "normalized_score": 0}
    summary = {"args": args, "data": data, "actor": grid.VARIANTS[variant].script.Actor.kind, "device": "cpu"}
    summary |= {"episodic_return": 10 * values[2:].mean(), "normalized_score": values[2:].mean()}
    (folder / "result.json").write_text(json.dumps(summary))


def table(root, name):
    return scores.table(scores.read_runs(root), grid.TABLES[name][1], raw=name == "3").set_index(["task", "variant"])


def test_a_cell_pools_the_last_five_evaluations_of_each_seed(tmp_path):
    for seed in range(3):
        store(tmp_path, "joint", PEN, seed, np.arange(1, 6) + 5 * seed)  # 1 to 15
    cell = table(tmp_path, "1").loc[PEN, "joint"]
    assert (cell["mean"], cell["std"], cell["n"], cell["marks"]) == (8, pytest.approx(math.sqrt((15**2 - 1) / 12)), 3, "")
    assert (cell["paper_mean"], cell["paper_std"]) == (141.1, 14.8)
    raw = table(tmp_path, "3").loc[PEN, "joint"]
    assert raw["mean"] == 80 and math.isnan(raw["paper_mean"])


def test_summaries_cover_only_the_tasks_in_common(tmp_path):
    for variant, task, score in [("joint-basic", PEN, 10), ("joint-basic", DOOR, 40), ("joint-basic", HOPPER, 1000)]:
        store(tmp_path, variant, task, 0, score)
    store(tmp_path, "gaussian-basic", PEN, 0, 10)
    store(tmp_path, "gaussian-basic", DOOR, 0, 20)
    rows = table(tmp_path, "4")
    assert rows.loc["average", "mean"].to_dict() == {"joint-basic": 25, "gaussian-basic": 15}
    assert rows.loc["rank", "mean"].to_dict() == {"joint-basic": 1.25, "gaussian-basic": 1.75}
    assert rows.loc[("average", "joint-basic"), "paper_mean"] == pytest.approx((129.1 + 104.1) / 2)
    assert math.isnan(rows.loc[("iqm", "joint-basic"), "low"])  # one seed has no interval


def test_the_interquartile_mean_resamples_within_tasks():
    assert scores.interquartile_mean([np.array([0, 1, 2, 3.0]), np.array([4, 9, 50, 900.0])])[0] == (2 + 3 + 4 + 9) / 4
    assert scores.interquartile_mean([np.zeros(4), np.full(4, 10.0)]) == (5, 5, 5)  # pooled resampling would spread
    assert scores.interquartile_mean([np.array([0, 10.0])]) == (5, 0, 10)


def test_the_report_marks_what_is_no_reproduction(tmp_path):
    store(tmp_path, "joint", PEN, 0, 1, total_timesteps=500)
    store(tmp_path, "joint", DOOR, 0, 2, official=False)
    store(tmp_path, "joint", HOPPER, 0, 3, log_alpha=1.0)
    store(tmp_path, "sigma-0", PEN, 0, 4, exp_name="sajrip_continuous")  # run by hand: known by its flags
    store(tmp_path, "joint", PEN, 0, 500, exp_name="my-experiment")
    report.write(tmp_path, tmp_path / "report")
    text = (tmp_path / "report" / "report.md").read_text()
    for cell in ("1.0 ± 0.0 (n=1)† |", "2.0 ± 0.0 (n=1)‡ |", "3.0 ± 0.0 (n=1)† |", "4.0 ± 0.0 (n=1) |", "2.0 (3 tasks)†‡ |"):
        assert cell in text
    assert "500.0" not in text and len(commands := set(pd.read_csv(tmp_path / "report" / "runs.csv")["command"])) == 5
    assert f"python sajrip_continuous.py --env-id {HOPPER} --exp-name joint --log-alpha 1.0" in commands
    assert (tmp_path / "report" / "sigma.png").exists()


def test_two_runs_of_one_seed_are_refused(tmp_path):
    store(tmp_path / "a", "joint", PEN, 0, 1)
    store(tmp_path / "b", "joint", PEN, 0, 2)
    with pytest.raises(UserError, match="are both joint"):
        scores.read_runs(tmp_path)


def test_figure_3_needs_one_run_of_each_actor_on_the_same_data(train, tmp_path):
    def run(name, seed, **more):
        np.savez(tmp_path / f"{name}.npz", **random_arrays(4, 2, rows=200, seed=seed))
        return train(name, env_id="none", dataset_path=tmp_path / f"{name}.npz", **more)

    implicit, gaussian = run("implicit", 0), run("gaussian", 0, script=sajrip_gaussian_ablation)
    figure3.main(implicit, gaussian, tmp_path / "figure.png")
    assert (tmp_path / "figure.pdf").stat().st_size > 5000
    with pytest.raises(UserError, match="different data"):
        figure3.main(implicit, run("other", 1, script=sajrip_gaussian_ablation))
    with pytest.raises(UserError, match="has the gaussian actor"):
        figure3.main(gaussian, implicit)
