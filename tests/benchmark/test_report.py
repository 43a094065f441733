"""The report's numbers, against ones worked out by hand, and Figure 3."""

import math
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up_runs import store

import sajrip_continuous
import sajrip_gaussian_ablation
from benchmark import figure3, report
from benchmark.baselines.synthetic import random_arrays
from benchmark.grid import variants as grid
from benchmark.reporting import plots, scores, tables
from d4rl_tasks import UserError
from sajrip_utils import flags, settings

HOPPER, PEN, DOOR = "hopper-medium-v0", "pen-expert-v0", "door-expert-v0"


def table(root, name):
    cells = tables.choose(scores.pooled(scores.read_runs(root)))
    return tables.table(cells, grid.TABLES[name][1], raw=name == "3").set_index(["task", "variant"])


@pytest.fixture
def written(tmp_path, monkeypatch):
    """The text of the report on `tmp_path`, with no time spent on drawing."""
    monkeypatch.setattr(plots, "curves", lambda *_: None)
    monkeypatch.setattr(plots, "sigma_sweep", lambda *_: None)

    def write(root=tmp_path):
        report.write(root, tmp_path / "report")
        return (tmp_path / "report" / "report.md").read_text(encoding="utf-8")

    return write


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
    assert tables.interquartile_mean([np.array([0, 1, 2, 3.0]), np.array([4, 9, 50, 900.0])])[0] == (2 + 3 + 4 + 9) / 4
    assert tables.interquartile_mean([np.zeros(4), np.full(4, 10.0)]) == (5, 5, 5)  # pooled resampling would spread
    assert tables.interquartile_mean([np.array([0, 10.0])]) == (5, 0, 10)


def test_the_report_marks_what_is_no_reproduction(tmp_path):
    store(tmp_path, "joint", PEN, 0, 1, total_timesteps=50_000)
    store(tmp_path, "joint", DOOR, 0, 2, official=False)
    store(tmp_path, "joint", HOPPER, 0, 3, log_alpha=1.0)
    store(tmp_path, "sigma-0", PEN, 0, 4, exp_name="sajrip_continuous")  # run by hand: known by its flags
    store(tmp_path, "joint", PEN, 0, 500, exp_name="my-experiment")
    report.write(tmp_path, tmp_path / "report")
    text = (tmp_path / "report" / "report.md").read_text()
    for cell in ("1.0 ± 0.0 (n=1)† |", "2.0 ± 0.0 (n=1)‡ |", "3.0 ± 0.0 (n=1)† |", "4.0 ± 0.0 (n=1) |", "2.0 (3 tasks)†‡ |"):
        assert cell in text
    assert (
        "500.0" not in text.split("## Every variant")[0]
        and len(commands := set(pd.read_csv(tmp_path / "report" / "runs.csv")["command"])) == 5
    )
    assert f"python sajrip_continuous.py --env-id {HOPPER} --exp-name joint --log-alpha 1.0 --recipe paper" in commands
    assert all((tmp_path / "report" / name).stat().st_size > 5000 for name in ("sigma.png", "curves1.png", "sweep1.png"))


@pytest.mark.parametrize(
    "other",
    [
        {"log_alpha": 1.0},
        {"total_timesteps": 50_000},
        {"data": "other", "official": False},
        {"script": "f" * 64},
        {"script": None},
        {"recipe": "tuned"},
        {"a_flag_of_my_own": 1},
    ],
    ids=str,
)
def test_only_seeds_share_a_cell(other, tmp_path, written):
    store(tmp_path / "b", "joint", PEN, 0, 10)
    store(tmp_path / "b", "joint", PEN, 1, 20, cuda=False, eval_workers=3)  # these change no result
    for seed in (1, 2, 3):
        store(tmp_path / "a", "joint", PEN, seed, 900, **other)
    cell = table(tmp_path, "1").loc[PEN, "joint"]
    assert (cell["mean"], cell["n"], cell["marks"]) == (15, 2, "")
    assert "| 900.0 ± 0.0 | 3 |" in written()


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([3.0, 4.0]), st.sampled_from("ab")), min_size=1, max_size=5))
def test_each_distinct_run_counts_once(tmp_path_factory, runs):
    root = tmp_path_factory.mktemp("runs")
    for i, (seed, log_alpha, data) in enumerate(runs):
        store(root / str(i), "joint", PEN, seed, 1, log_alpha=log_alpha, data=data)
    cells = scores.pooled(scores.read_runs(root))
    assert len(cells) == len({run[1:] for run in runs}) and sum(map(len, cells)) == len(set(runs))


def test_the_same_seed_twice_counts_once_and_is_named(tmp_path, written):
    store(tmp_path / "a", "joint", PEN, 0, 1)
    store(tmp_path / "b", "joint", PEN, 0, 2)
    text = written()
    assert "| 1.0 ± 0.0 (n=1) |" in text and "/b/joint/pen-expert-v0/0: the same settings, data and seed" in text


def test_the_first_releases_runs_pool_with_the_present_scripts_alone(tmp_path, written):
    store(tmp_path, "joint", PEN, 0, 10, format_version=1)
    store(tmp_path, "joint", PEN, 1, 20)
    store(tmp_path, "joint", PEN, 2, 900, script="f" * 64)
    store(tmp_path, "joint", DOOR, 0, 7, script="f" * 64)
    text = written()
    assert "| 15.0 ± 5.0 (n=2) |" in text and "| 7.0 ± 0.0 (n=1)§ |" in text and "| joint | ffffffff | 900.0" in text
    assert f"joint on {PEN} pools runs of different scripts" in text and f"joint on {PEN} has runs of different scripts" in text


@pytest.mark.parametrize("name", ["joint", "sajrip_continuous"])
def test_a_tuned_run_is_never_the_papers(name, tmp_path, written):
    store(tmp_path, "joint", PEN, 0, 5, exp_name=name, recipe="tuned")
    assert "| 1 | tuned | 5.0 ± 0.0 | 1 |" in written() and table(tmp_path, "1").empty


@pytest.mark.parametrize("format_version", [1, 2])
def test_an_imitator_is_not_the_methods_score(format_version, tmp_path, written):
    store(tmp_path, "joint", PEN, 0, 5, total_timesteps=40_000, format_version=format_version)
    assert "| 5.0 ± 0.0 | 1 | imitation only" in written() and table(tmp_path, "1").empty


def test_a_sweep_gets_a_row_for_each_setting_and_a_column_for_each_flag_that_varies(tmp_path, written):
    for log_alpha, gamma, values in [(10.0, 0.99, [1, 3]), (2.0, 0.99, [10]), (2.0, 0.5, [20]), (8.0, 0.99, [30, 40])]:
        for seed, value in enumerate(values):
            changes = {"exp_name": "sajrip_continuous", "log_alpha": log_alpha, "gamma": gamma}
            store(tmp_path / f"{log_alpha}-{gamma}", "joint", PEN, seed, value, **changes)
    store(tmp_path / "elsewhere", "joint", PEN, 0, 50, data="a|b", official=False, exp_name="*mine*")
    text = written()
    assert (
        "| row | name | --gamma | --log-alpha | normalized score | n |\n| --- | --- | --- | --- | --- | --- |\n"
        "| 1 | joint | 0.5 | 2.0 | 20.0 ± 0.0 | 1 |\n| 2 | joint | 0.99 | 2.0 | 10.0 ± 0.0 | 1 |\n"
        "| 3 | joint | 0.99 | 8.0 | 35.0 ± 5.0 | 2 |\n| 4 | joint | 0.99 | 10.0 | 2.0 ± 1.0 | 2 |\n"
    ) in text
    assert rf"## {PEN}, a\|b.hdf5" in text and r"| 1 | \*mine\* | 50.0 ± 0.0 | 1 |" in text
    assert table(tmp_path, "1").loc[(PEN, "joint"), "mean"] == 35  # Adroit's own log alpha


def test_without_a_simulator_the_rows_hold_what_the_runs_report(tmp_path):
    for seed, agreement in enumerate([0.8, 0.9]):
        verdict = {"critic_agreement": agreement, "acting": "improves", "action_distance": {"valve": 2.0 + seed}}
        store(tmp_path, "joint", "none", seed, None, recipe="tuned", more={"verdict": verdict})
    store(tmp_path, "joint", "none", 2, None, format_version=1, exp_name=r"$\old$")
    report.write(tmp_path, tmp_path / "report")
    text = (tmp_path / "report" / "report.md").read_text(encoding="utf-8")
    rows = [[word.strip() for word in line.split("|")] for line in text.splitlines() if line.startswith("|")]
    old, new = (dict(zip(rows[0], row, strict=True)) for row in rows[2:])
    assert (new["critic agreement"], new["acting"], new["distance of valve"]) == ("0.85 ± 0.05", "improves", "2.5 ± 0.5")
    assert (old["critic agreement"], old[r"qf\_loss"]) == ("", "0.25 ± 0") and (tmp_path / "report" / "sweep1.png").exists()


def test_tasks_outside_the_papers_follow_its_own(tmp_path):
    for task in ("antmaze-umaze-v2", PEN, "hammer-human-v0"):
        store(tmp_path, "joint", task, 0, 5)
    rows = table(tmp_path, "1").xs("joint", level="variant")
    assert list(rows.index[:4]) == [PEN, "antmaze-umaze-v2", "hammer-human-v0", "average"] and set(rows["marks"]) == {""}
    assert rows["paper_mean"].notna().tolist()[:4] == [True, False, False, False]


def test_links_are_followed_once(tmp_path, written):
    store(tmp_path / "disk", "joint", PEN, 0, 1)
    store(tmp_path / "beside", "joint", DOOR, 0, 1)
    root = tmp_path / "runs"
    root.mkdir()
    for name, target in {"one": "../disk", "two": "../disk/joint", "loop": ".", "up": "..", "gone": "nowhere"}.items():
        (root / name).symlink_to(target)
    text = written(root)
    assert "Finished runs: 1," in text and "Left out: 1." in text and "gone: a link that leads nowhere" in text


@pytest.mark.parametrize(
    ("name", "contents", "reason"),
    [
        ("result.json", None, "unfinished"),
        ("result.json", b'{"format_ver', "damaged"),
        ("result.json", b"\xff\x00", "damaged"),
        ("result.json", b"[]", "damaged"),
        ("result.json", b'{"format_version": 2}', "damaged: it lacks 'actor'"),
        ("result.json", b'{"format_version": 3}', "a later release"),
        ("result.json", b'{"format_version": 2, "simulator_fault": "NaN"}', "its simulator failed: NaN"),
        ("progress.csv", None, "damaged"),
        ("progress.csv", b"", "damaged"),
        ("progress.csv", b"step,episodic_return,normalized_score\n5,1,1\n", "damaged: progress.csv ends before"),
        ("progress.csv", b"step,episodic_return,normalized_score\n1000000,1,\n", "damaged: one of its last scores"),
    ],
)
def test_a_damaged_run_is_named_and_the_rest_reported(name, contents, reason, tmp_path, written, capsys):
    store(tmp_path, "joint", PEN, 0, 1)
    folder = store(tmp_path, "joint", PEN, 1, 900)
    (folder / name).unlink() if contents is None else (folder / name).write_bytes(contents)
    text = written()
    assert "| 1.0 ± 0.0 (n=1) |" in text and f"{PEN}/1: {reason}" in text and f"{folder}: {reason}" in capsys.readouterr().err
    shutil.rmtree(folder.with_name("0"))
    with pytest.raises(UserError, match="no finished run"):
        written()


@pytest.mark.parametrize("changes", [{"recipe": "tuned", "normalize": False}, {"hidden_sizes": [7, 9], "cuda": False}])
def test_the_listed_command_makes_the_run(changes, tmp_path):
    store(tmp_path, "joint", "pendulum-random-generated", 3, 1, **changes)
    (run,) = scores.read_runs(tmp_path)
    args = flags.parse(sajrip_continuous.Args, argv=shlex.split(report.command(run.result))[2:])
    assert settings.as_plain_values(args) == run.result["args"]


def test_figure_3_needs_one_run_of_each_actor_on_the_same_data(train, tmp_path):
    def run(name, seed, **more):
        np.savez(tmp_path / f"{name}.npz", **random_arrays(4, 2, rows=200, seed=seed))
        return train(name, env_id="none", dataset_path=tmp_path / f"{name}.npz", **more)

    implicit, gaussian = run("implicit", 0), run("gaussian", 0, script=sajrip_gaussian_ablation)
    figure3.main(implicit, gaussian, tmp_path / "figure.png")
    assert (tmp_path / "figure.pdf").stat().st_size > 5000
    with pytest.raises(UserError, match="different data"):
        figure3.main(implicit, run("other", 1, script=sajrip_gaussian_ablation))
    with pytest.raises(UserError, match="the gaussian actor"):
        figure3.main(gaussian, implicit)
