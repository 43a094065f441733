"""The run folder: what it holds, resuming it, and what it refuses."""

import json
import os
import resource
import signal
import subprocess
import sys
import tarfile
import time

import filelock
import numpy as np
import psutil
import pytest
import torch
from helpers import ROOT, TINY, assert_same_training, command, contents, progress, result
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sajrip_continuous
import sajrip_gaussian_ablation
from benchmark.baselines.synthetic import random_arrays
from benchmark.reporting.scores import read_runs
from d4rl_tasks import UserError, load_task
from sajrip_continuous import Agent, Args, make_policy
from sajrip_utils import checkpoints, evaluation, flags, recipes, saved_runs

SCORE_IN_0_1_0 = -1495.3  # what that release's --eval-only --eval-episodes 1 prints for the stored run


def events(folder):
    return EventAccumulator(str(folder), purge_orphaned_data=False).Reload()


def own_data(path, seed=0):
    np.savez(path, **random_arrays(3, 1, rows=200, seed=seed))
    return path


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_rows(folder):
    return (folder / "progress.csv").exists() and progress(folder)


def test_a_finished_run_holds_its_logs_and_the_mean_of_its_last_five_evaluations(train):
    folder = train(total_timesteps=26)
    rows, summary = progress(folder), result(folder)
    header = "step,episodic_return,normalized_score,sps,qf_loss,actor_loss,discriminator_loss"
    header += ",qf1_values,d_real,d_fake,generator_loss,action_spread,critic_agreement"
    assert (folder / "progress.csv").read_text().splitlines()[0] == header
    assert [int(row["step"]) for row in rows] == [4, 8, 12, 16, 20, 24, 26]
    assert summary["episodic_return"] == pytest.approx(sum(float(row["episodic_return"]) for row in rows[2:]) / 5)
    assert (summary["data"]["official"], summary["data"]["rows"], summary["device"]) == (False, 39_800, "cpu")
    tags = {"charts/SPS", "losses/qf_loss", "losses/qf1_values", "losses/actor_loss", "losses/generator_loss"}
    tags |= {"losses/discriminator_loss", "gan/d_real", "gan/d_fake", "gan/action_spread", "eval/episodic_return"}
    tags |= {"charts/critic_agreement"}
    assert set(events(folder).Tags()["scalars"]) == tags


def test_scores_are_normalised(train, tmp_path):
    np.savez(tmp_path / "hopper.npz", **random_arrays(11, 3, rows=200))
    summary = result(train(env_id="hopper-medium-v0", dataset_path=tmp_path / "hopper.npz"))
    assert summary["normalized_score"] == pytest.approx(100 * (summary["episodic_return"] + 20.272305) / (3234.3 + 20.272305))


def test_the_loop_keeps_the_actors_frequency_and_ends_the_warm_start(train, monkeypatch):
    modes, update = [], Agent.update
    monkeypatch.setattr(Agent, "update", lambda agent, *mode: modes.append(mode) or update(agent, *mode))
    train(total_timesteps=7, policy_frequency=3, warm_start_steps=3, eval_frequency=1)
    assert [step for step, (actor, _) in enumerate(modes, 1) if actor] == [3, 6]
    assert [warm for _, warm in modes] == [True] * 3 + [False] * 4


def test_evaluation_settings_do_not_change_training(train):
    assert_same_training(train("a"), train("b", eval_frequency=5, eval_episodes=3))


def test_workers_give_the_same_scores_and_do_not_outlive_the_run(train):
    assert progress(train("a", eval_episodes=3)) == progress(train("b", eval_episodes=3, eval_workers=2))
    assert not [child for child in psutil.Process().children() if "popen_loky" in " ".join(child.cmdline())]


@pytest.mark.parametrize("script", [sajrip_continuous, sajrip_gaussian_ablation])
def test_a_longer_total_extends_a_run_exactly(train, script):
    train("extended", script, total_timesteps=8)
    extended, whole = train("extended", script), train("whole", script)
    assert_same_training(extended, whole)
    assert progress(extended) == progress(whole)
    assert [event.step for event in events(extended).Scalars("losses/qf_loss")] == [4, 8, 12]


def test_running_a_finished_run_again_changes_nothing(train):
    before = contents(train())
    assert contents(train()) == before


def test_an_evaluation_that_was_cut_off_is_done_again(train, monkeypatch):
    mean_return = evaluation.mean_return
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(evaluation, "mean_return", lambda *args: 1 / 0 if args[4] == 8 else mean_return(*args))
        train("cut")
    assert progress(train("cut")) == progress(train("whole"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_resumes_exactly(number, train, tmp_path):
    folder = tmp_path / "stopped"
    process = subprocess.Popen(command(folder, total_timesteps=10**6, eval_frequency=40, eval_workers=1), stderr=subprocess.PIPE)
    wait_for(lambda: has_rows(folder))
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    errors = process.communicate(timeout=60)[1].decode()  # it returns once every child has closed the pipe
    wait_for(lambda: not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE])
    assert children and not (folder / "result.json").exists()
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number
        assert "stopped and saved" in errors and "Traceback" not in errors
    rest = {"total_timesteps": checkpoints.read(folder)["step"] + 5, "eval_frequency": 40}
    assert_same_training(train("stopped", **rest), train("whole", **rest))
    assert progress(folder) == progress(tmp_path / "whole")


def test_a_signal_saves_the_update_in_hand(train, monkeypatch, tmp_path):
    update, steps = Agent.update, iter(range(1, 99))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Agent, "update", lambda *args: (next(steps) == 7 and signal.raise_signal(signal.SIGTERM)) or update(*args))
        train()
    assert checkpoints.read(tmp_path / "run")["step"] == 7
    assert [row["step"] for row in progress(train(total_timesteps=7))] == ["4", "7"]


def test_a_write_cut_short_keeps_the_last_checkpoint(train):
    folder = train(total_timesteps=4)
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot write .*checkpoint\.pt"):
            train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert all(contents(folder)[name] == before[name] for name in ("checkpoint.pt", "result.json", "progress.csv"))
    assert not list(folder.glob(".partial*"))
    assert_same_training(train(), train("whole"))


def test_a_folder_is_never_mixed(train, tmp_path):
    data = own_data(tmp_path / "data.npz")
    folder = train(dataset_path=data)
    before = contents(folder)
    for changes, message in [
        ({"gamma": 0.9}, r"--gamma 0.99 \(now 0.9\)"),
        ({"seed": 1}, "--seed 0"),
        ({"dataset_path": own_data(tmp_path / "other.npz", seed=1)}, "other data"),
        ({"total_timesteps": 8}, "past --total-timesteps 8"),
        ({"script": sajrip_gaussian_ablation}, "a run of sajrip_continuous.py"),
    ]:
        with pytest.raises(UserError, match=message):
            train(**{"dataset_path": data} | changes)
    with filelock.FileLock(folder / ".lock"), pytest.raises(UserError, match="another process"):
        train(dataset_path=data)
    assert contents(folder) == before
    assert len(progress(train(dataset_path=data.rename(tmp_path / "moved.npz"), total_timesteps=16))) == 4
    (folder / "checkpoint.pt").unlink()
    with pytest.raises(UserError, match="but no checkpoint"):
        train()


def test_runs_without_a_named_folder_never_share_one(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "time", lambda: 1e9)
    train(run_dir=None, total_timesteps=4), train(run_dir=None, total_timesteps=8)
    assert sorted(result(folder)["args"]["total_timesteps"] for folder in (tmp_path / "runs").iterdir()) == [4, 8]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_damaged_or_foreign_checkpoint_is_refused(train, tmp_path):
    path = train() / "checkpoint.pt"
    good = path.read_bytes()
    for damaged in (b"", good[:100_000], good[:3_000_000] + bytes(64) + good[3_000_064:]):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="damaged"):
            train()
    torch.save({"format_version": 1, "args": Payload(tmp_path / "ran")}, path)
    with pytest.raises(UserError, match="not written by these scripts"):
        train()
    assert not (tmp_path / "ran").exists()
    torch.save({"format_version": 99}, path)
    with pytest.raises(UserError, match="format version 99"):
        train()


def test_a_loss_that_is_not_finite_stops_the_run(train, tmp_path, monkeypatch):
    monkeypatch.setattr(Agent, "smoothed_value", lambda agent, s, z: torch.full((len(s),), 1e30))
    with pytest.raises(UserError, match=r"qf_loss is (inf|nan) at update 4\. The likely cause"):
        train()
    assert checkpoints.read(tmp_path / "run")["step"] == 0
    assert not (tmp_path / "run" / "result.json").exists()


def test_eval_only_needs_no_dataset_and_changes_nothing(train, tmp_path, capsys):
    folder = train(dataset_path=own_data(tmp_path / "data.npz"), eval_episodes=10)
    (tmp_path / "data.npz").unlink()
    before = contents(folder)
    saved_runs.evaluate_saved(Args(run_dir=folder), make_policy)
    assert f"10 episodes: return {float(progress(folder)[-1]['episodic_return']):.1f}" in capsys.readouterr().out
    assert contents(folder) == before


def test_data_without_a_simulator_trains_and_has_no_score(train, tmp_path):
    folder = train(env_id="none", dataset_path=own_data(tmp_path / "data.npz"))
    assert result(folder)["episodic_return"] is None and progress(folder)[-1]["episodic_return"] == ""
    with pytest.raises(UserError, match="without a simulator"):
        saved_runs.evaluate_saved(Args(run_dir=folder), make_policy)


@pytest.mark.parametrize("script", [sajrip_continuous, sajrip_gaussian_ablation])
def test_the_exported_policy_runs_without_the_project(script, train, tmp_path):
    folder = train(script=script)
    program = """if True:
        import sys
        sys.modules.update(d4rl_tasks=None, sajrip_continuous=None, sajrip_gaussian_ablation=None)
        import torch
        policy = torch.export.load("policy.pt2").module()
        torch.manual_seed(0)
        print([policy(torch.ones(n, 3)).tolist() for n in (1, 7)])"""
    output = subprocess.run([sys.executable, "-I", "-c", program], cwd=folder, capture_output=True, check=True).stdout
    policy, _ = saved_runs.load_policy(folder, script.Args, script.make_policy)
    torch.manual_seed(0)
    for actions in json.loads(output):
        torch.testing.assert_close(torch.tensor(actions), policy(torch.ones(len(actions), 3)))
    assert os.fsencode(ROOT) not in (folder / "policy.pt2").read_bytes()


def test_a_video_is_recorded(train):
    import imageio

    with imageio.get_reader(train(capture_video=True) / "videos" / "step-12.mp4") as video:
        assert video.count_frames() == 200 and video.get_data(0).std() > 0


def test_tracking_logs_to_wandb(tmp_path):
    pytest.importorskip("wandb")
    env = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    subprocess.run([*command(tmp_path / "run"), "--track"], env=env, check=True, cwd=tmp_path)
    (record,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    assert b"eval/episodic_return" in record.read_bytes() and b"sigma_bellman" in record.read_bytes()


@pytest.mark.parametrize(
    "words",
    [
        *("--gamma 1.5", "--gamma nan", "--tau 0", "--batch-size 0", "--q-lr -1", "--sigma-bellman inf", "--seed -1"),
        *("--total-timesteps 0", "--policy-frequency 0", "--eval-frequency 0", "--eval-episodes 0", "--log-alpha 1000"),
        *("--num-smooth-states -1", "--num-smooth-states 5 --mirrored-noise", "--eval-workers -1"),
    ],
)
def test_nonsensical_flags_are_refused_by_name(words):
    with pytest.raises(UserError, match=words.split()[0]):
        recipes.prepare(flags.parse(Args, argv=words.split()))


def test_a_run_stored_in_format_1_resumes(tmp_path):
    """The archive holds a dataset and a finished run on it. Its tensors were made periodic, so that it compresses."""
    with tarfile.open(ROOT / "tests" / "stored" / "format1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "run"
    before = progress(folder)
    assert read_runs(tmp_path)[0].result["episodic_return"] == pytest.approx(
        np.mean([float(row["episodic_return"]) for row in before])
    )
    command_of_then = {name: value for name, value in TINY.items() if name != "recipe"}
    now = {"run_dir": folder, "dataset_path": tmp_path / "data.hdf5", "total_timesteps": 16}
    assert sajrip_continuous.train(Args(**command_of_then | now))["recipe"] == "paper"
    assert [{name: row[name] for name in before[0]} for row in progress(folder)[:3]] == before and len(progress(folder)) == 4


def test_a_run_stored_in_format_1_keeps_its_score_and_its_files(tmp_path):
    with tarfile.open(ROOT / "tests" / "stored" / "format1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "run"
    before = contents(folder)
    assert saved_runs.evaluate_saved(Args(run_dir=folder), make_policy) == pytest.approx(SCORE_IN_0_1_0, abs=0.05)
    assert sajrip_continuous.train(Args(run_dir=folder, dataset_path=tmp_path / "data.hdf5")) == result(folder)
    assert contents(folder) == before


def test_settings_that_are_not_given_come_from_the_checkpoint(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = {"recipe": "tuned", "gamma": 0.9, "seed": 3, "dataset_path": own_data(tmp_path / "data.npz").name}
    folder, whole = train(**flags, total_timesteps=8), train("whole", **flags)
    monkeypatch.chdir(folder)
    assert sajrip_continuous.train(Args(run_dir=folder, total_timesteps=12, eval_workers=0, cuda=False))["recipe"] == "tuned"
    assert_same_training(folder, whole)
    assert saved_runs.evaluate_saved(Args(run_dir=folder), make_policy) == float(progress(whole)[-1]["episodic_return"])
    with pytest.raises(UserError, match=r"--gamma 0.9 \(now 0.99\)"):
        sajrip_continuous.train(Args(run_dir=folder, gamma=0.99))


def test_a_run_that_ended_off_the_schedule_and_is_extended_equals_one_run_straight_through(train):
    train("extended", total_timesteps=6)
    extended, whole = train("extended"), train("whole")
    assert progress(extended) == progress(whole) and result(extended)["episodic_return"] == result(whole)["episodic_return"]


def test_an_extension_that_is_stopped_leaves_no_stale_policy(train, monkeypatch):
    folder, update = train(total_timesteps=4), Agent.update
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Agent, "update", lambda *args: signal.raise_signal(signal.SIGTERM) or update(*args))
        train()
    assert checkpoints.read(folder)["step"] == 5 and not {"policy.pt2", "result.json"} & contents(folder).keys()


@pytest.mark.parametrize(("total", "ran"), [(4, False), (5, False), (6, True)])
def test_a_run_that_ends_in_its_warm_start_says_so(total, ran, train, capsys):
    assert result(train(total_timesteps=total, warm_start_steps=4))["q_term_ran"] == ran  # the actor moves in even updates
    assert ("The Q term never ran" in capsys.readouterr().out) != ran


def test_flags_that_need_too_much_memory_get_one_error_and_bind_nobody(train, monkeypatch, tmp_path):
    with pytest.raises(UserError, match=r"more memory than there is \(at least .* GB"):
        train(batch_size=100_000, num_smooth_states=100_000, num_action_samples=1000)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="more memory than there is"):
        patch.setattr(Agent, "update", lambda *_: torch.empty(2**55))
        train(batch_size=64)
    assert checkpoints.read(tmp_path / "run")["step"] == 0
    assert_same_training(train(), train("whole"))


def test_a_file_that_is_now_read_differently_is_recorded_or_named_as_the_cause(train, tmp_path):
    folder = train(dataset_path=own_data(tmp_path / "data.npz"))
    saved = checkpoints.read(folder)
    saved["data"]["transitions_sha256"] = "as read by an earlier release"
    checkpoints.write(folder, saved | {"spaces": saved["spaces"] | {"action_low": [-9999.0]}})
    with pytest.raises(UserError, match="cannot be resumed: this release reads"):
        train(total_timesteps=16)
    assert saved_runs.evaluate_saved(Args(run_dir=folder), make_policy) < 0
    checkpoints.write(folder, saved)
    assert [result(train(total_timesteps=total))["data"]["read_differently_until"] for total in (16, 20)] == [12, 12]


def test_the_tuned_policy_that_is_exported_is_the_one_that_was_evaluated_and_judged(train):
    folder = train(recipe="tuned")
    policy, task = torch.export.load(folder / "policy.pt2").module(), load_task(TINY["env_id"])
    assert evaluation.mean_return(policy, task.simulator, 1, 0, 12) == pytest.approx(
        float(progress(folder)[-1]["episodic_return"])
    )
    observations = torch.from_numpy(task.transitions.observations[:5000])
    actions = policy(observations).detach()
    assert torch.equal(actions, policy(observations)) and policy(1e30 * observations).abs().max() <= 2
    torch.testing.assert_close(policy(observations[:1]), actions[:1])
    distance = np.abs(actions.numpy() - task.transitions.actions[:5000]).mean()
    assert result(folder)["verdict"]["action_distance"] == {"action 0": pytest.approx(distance, rel=0.05)}


def test_a_run_stored_in_format_2_evaluates_resumes_and_is_reported(tmp_path):
    """A tuned run with small networks, which ended off its schedule."""
    with tarfile.open(ROOT / "tests" / "stored" / "format2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "run"
    before = progress(folder)
    stored = result(folder)  # it is older than this flag
    assert read_runs(tmp_path)[0].result == stored | {"args": stored["args"] | {"discriminator_shrink": 1}}
    score = saved_runs.evaluate_saved(Args(run_dir=folder), make_policy)
    assert score == pytest.approx(float(before[-1]["episodic_return"]), rel=1e-3)
    sajrip_continuous.train(Args(run_dir=folder, dataset_path=tmp_path / "data.npz", total_timesteps=16, eval_workers=0))
    assert progress(folder)[:2] == before[:2] and [row["step"] for row in progress(folder)] == ["4", "8", "12", "16"]
