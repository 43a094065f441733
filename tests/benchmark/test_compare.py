"""The comparison with d3rlpy's methods: its statistics, and that all get the same transitions and episodes."""

import dataclasses
import importlib.util
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import result
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import sajrip_continuous
from benchmark import compare, report
from benchmark.baselines import peers
from benchmark.baselines.synthetic import random_arrays
from benchmark.grid import workers
from benchmark.reporting import comparison
from benchmark.reporting.scores import Run
from d4rl_tasks import UserError, load_task
from d4rl_tasks.data.transitions import Transitions
from sajrip_utils import evaluation, flags

PENDULUM = "pendulum-random-generated"
needs_d3rlpy = pytest.mark.skipif(not importlib.util.find_spec("d3rlpy"), reason="needs d3rlpy")


def test_intervals_are_students_and_welchs():
    a, b = np.array([3.0, 9, 4]), np.array([1.0, 2, 0, 7, 1])
    assert comparison.interval([a], [1]) == pytest.approx((a.mean(), *stats.ttest_1samp(a, 0).confidence_interval()))
    assert comparison.interval([a, b], [1, -1])[1:] == pytest.approx(stats.ttest_ind(a, b, equal_var=False).confidence_interval())
    assert np.isnan(comparison.interval([a, b[:1]], [0.5, 0.5])[1])


def test_the_table_and_the_time_to_the_better_peers_score(tmp_path):
    def seeds(seconds, *returns):
        """Two seeds, 1 below and 1 above `returns`, with `seconds` between evaluations."""
        times = seconds * np.arange(1, len(returns) + 1)
        return [Run(tmp_path, curve=pd.DataFrame({"episodic_return": np.add(returns, d), "cpu_seconds": times})) for d in (-1, 1)]

    row = {"tuned": seeds(1, 0, 40, 80, 80, 80, 80), "td3bc": seeds(2, 10, 10), "iql": seeds(3, 20, 40)}
    cells = {"a": row, "b": row, "unscaled": row, "unfinished": {"tuned": row["tuned"]}}
    comparison.write(cells, {"a": (0, 100), "b": (-100, 100), "unfinished": (0, 1)}, [], tmp_path)
    table = pd.read_csv(tmp_path / "comparison.csv", index_col=["task", "method"])
    assert table.loc["a", "mean"].tolist() == [72, 10, 30] and table.loc["b", "mean"].tolist() == [86, 55, 65]
    mean = table.loc["mean of 2 tasks"]
    assert mean["mean"].tolist() == [79, 32.5, 47.5] and mean["lead"].tolist()[1:] == [46.5, 31.5]
    assert mean["cpu_seconds"].tolist() == [6, 4, 6]
    assert mean["cpu_seconds_to_better_peer"].fillna(-1).tolist() == [3, -1, 6]  # ours goes 0, 20, 40 on task a
    text = (tmp_path / "comparison.md").read_text()
    assert "| a | 72.0 [59.3, 84.7] (n=2) |" in text and "| a | 3.0 of 6.0 | never of 4.0 | 6.0 of 6.0 |" in text
    assert "unscaled (raw return)" in text and "unscaled, unfinished." in text and (tmp_path / "mean.png").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"best": {"pendulum": 0}}, "not the id"),
        ({"best": {PENDULUM: -5000}}, "above the log's own"),
        ({"updates": 30}, "multiples of 20"),
        ({"tasks": ["a=x/log.npz", "a=y/log.npz"]}, "same id and file name"),
        ({"seeds": ()}, "at least one"),
    ],
)
def test_bad_choices_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        compare.main(compare.Args(**{"tasks": [PENDULUM]} | changes))


@needs_d3rlpy
@given(st.lists(st.sampled_from(["goes on", "terminates", "is cut"]), min_size=1, max_size=12))
def test_the_peers_get_exactly_our_transitions(steps):
    from d3rlpy.dataset import BasicTransitionPicker

    states, kinds = np.arange(len(steps), dtype=np.float32)[:, None], np.array(steps)
    next_states = states + np.float32(1 + 50 * (kinds == "is cut"))[:, None]
    ours = Transitions(states, -states, 2 * states[:, 0], next_states, np.float32(kinds == "terminates"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(peers, "LONGEST_EPISODE", 3)
        theirs = [BasicTransitionPicker()(each, i) for each in peers.episodes(ours) for i in range(each.transition_count)]
    for got, (state, action, reward, next_state, terminal) in zip(theirs, zip(*ours, strict=True), strict=True):
        assert (got.observation, got.action, got.reward, got.terminal) == (state, action, reward, terminal)
        assert terminal or got.next_observation == next_state


@needs_d3rlpy
@pytest.mark.parametrize(
    ("env_id", "expected"), [(PENDULUM, (0.7, 3)), ("pen-expert-v0", (0.7, 0.5)), ("antmaze-umaze-v2", (0.9, 10))]
)
def test_iql_has_its_papers_settings_and_bears_constant_columns(env_id, expected, tmp_path):
    arrays = random_arrays(3, 2, rows=50)
    arrays["actions"][:, 0], arrays["rewards"][:] = 1500, 0
    np.savez(tmp_path / "log.npz", **arrays)
    method, buffer = peers.build(peers.Args("iql", env_id), load_task("none", tmp_path / "log.npz"))
    assert (method.config.expectile, method.config.weight_temp) == expected
    assert np.isfinite(list(method.update(buffer.sample_transition_batch(8)).values())).all()
    assert method.predict(arrays["observations"])[:, 0] == pytest.approx(1500, rel=1e-3)


@needs_d3rlpy
@pytest.mark.parametrize(("returns", "scale"), [((10, 50), 25), ((40, 50), 20), ((-50, -40), 100), ((50, 50), 20)])
def test_iqls_rewards_span_1000_and_from_0_if_no_episode_is_poor(returns, scale):
    states = np.float32([[0], [1]])
    task = SimpleNamespace(transitions=Transitions(states, states, np.float32(returns), states, np.ones(2, np.float32)))
    scaler = peers.build(peers.Args("iql"), task)[0].config.reward_scaler
    assert scaler.transform_numpy(np.ones(1)) == pytest.approx(scale)


@pytest.mark.parametrize("methods", [("tuned",), pytest.param(("tuned", "td3bc", "iql"), marks=needs_d3rlpy)], ids=len)
def test_a_comparison_plays_the_same_episodes_and_resumes(methods, tmp_path, monkeypatch, capsys):
    played = []

    def play(policy, envs, rng, *_):
        played.append(int(rng.integers(2**31)))
        return [float(policy(evaluation.torch.ones(1, 3)))]

    def run_here(jobs, *_, on_gpus):
        for job in jobs:
            assert "OMP_NUM_THREADS=1" in job.words and not on_gpus
            script = sajrip_continuous if job.args.exp_name == "tuned" else peers
            script.train(flags.parse(script.Args, argv=job.words[job.words.index("--env-id") :]))

    monkeypatch.setattr(evaluation, "play", play)
    monkeypatch.setattr(workers, "run_here", run_here)
    args = compare.Args([PENDULUM], methods, (1,), {PENDULUM: 0}, 40, 20, 1, tmp_path / "runs", tmp_path / "out")
    assert compare.main(args) == 0
    assert len(set(played)) == 20 and played == played[:20] * len(methods)
    table = pd.read_csv(tmp_path / "out" / "comparison.csv", index_col="method")
    for method in methods:
        done = result(tmp_path / "runs" / method / PENDULUM / "seed1")
        assert table["mean"][method] == pytest.approx(
            100 - 100 * done["episodic_return"] / done["data"]["episodic_return"], abs=1e-3
        )
    assert pd.read_csv(tmp_path / "out" / "runs.csv")["variant"].tolist() == list(methods)

    monkeypatch.setattr(compare.comparison.plots, "curves", lambda *_: None)
    assert compare.main(args) == 0 and len(played) == 20 * len(methods)
    report.write(tmp_path / "runs", tmp_path / "report")
    assert all(f"| {method} |" in (tmp_path / "report" / "report.md").read_text(encoding="utf-8") for method in methods)
    capsys.readouterr()
    compare.main(dataclasses.replace(args, updates=60, dry_run=True))  # a longer run of ours leaves the peers' finished
    assert "--exp-name tuned" in (left := capsys.readouterr().out) and left.count("\n") == 1
