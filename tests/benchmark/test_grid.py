"""run_all.sh: which runs it makes, and how it starts and skips them."""

import json
import os
import shlex
import subprocess
import sys
import tarfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ROOT, result

import sajrip_continuous
from benchmark.baselines.synthetic import random_arrays
from benchmark.grid import launch, workers
from benchmark.grid.jobs import select
from d4rl_tasks import UserError, machine
from sajrip_utils import flags

SHORT = shlex.split("--total-timesteps 4 --warm-start-steps 1 --batch-size 8 --num-smooth-states 2 --eval-episodes 1 --no-cuda")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the grid runs on Linux")


def test_the_grid_is_the_papers(tmp_path):
    jobs = select({}, [], tmp_path)
    assert len({job.args.run_dir for job in jobs}) == 528 and len({job.args.env_id for job in jobs}) == 16
    found = {
        job.args.exp_name: (
            a.num_smooth_states,
            a.sigma_bellman,
            a.sigma_joint,
            a.matching[0],
            "gaussian_ablation" in job.command,
        )
        for job in jobs
        for a in [job.args]
    }
    assert found == {
        "joint": (50, 3e-4, 3e-4, "j", False),
        "joint-basic": (0, 3e-4, 0, "j", False),
        "cond-basic": (0, 3e-4, 0, "c", False),
        "gaussian-basic": (0, 3e-4, 0, "j", True),
        "no-joint-smoothing": (50, 3e-4, 0, "j", False),
        "no-bellman-smoothing": (50, 0, 3e-4, "j", False),
        **{f"sigma-{s}": (50, float(s), float(s), "j", False) for s in ("1e-2", "3e-3", "1e-3", "1e-4", "0")},
    }


def test_variables_narrow_the_grid_and_variants_outrank_flags(tmp_path):
    jobs = select(
        {"TABLES": "4,5", "VARIANTS": "joint gaussian-basic sigma-0", "TASKS": "pen-human-v0", "SEEDS": "7"}, SHORT, tmp_path
    )
    assert [(job.args.exp_name, job.args.num_smooth_states, job.args.seed) for job in jobs] == [
        ("joint", 2, 7),
        ("gaussian-basic", 0, 7),
    ]


@pytest.mark.parametrize(
    ("environ", "extra", "message"),
    [
        ({"TABLES": "2"}, [], "choices are 1 3 4"),
        ({"VARIANTS": "jiont"}, [], "jiont"),
        ({"TABLES": "4", "VARIANTS": "joint"}, [], "none of"),
        ({}, ["--seed=3"], "SEEDS"),
        ({}, ["--recipe", "tuned"], "paper's recipe"),
        ({}, ["--gamma", "2"], "--gamma"),
        ({"VARIANTS": "joint"}, ["--dataset-path", "x"], "one task"),
    ],
)
def test_bad_choices_are_refused(environ, extra, message, tmp_path):
    with pytest.raises(UserError, match=message):
        select(environ, extra, tmp_path)


def test_every_task_gets_the_papers_recipe(tmp_path):
    jobs = select(
        {"TASKS": "pendulum-random-generated antmaze-umaze-v2 hammer-human-v0", "VARIANTS": "joint", "SEEDS": "0"}, [], tmp_path
    )
    assert all("--recipe paper" in job.command for job in jobs)
    assert [(job.args.batch_size, job.args.log_alpha) for job in jobs] == [(512, 4), (512, 4), (512, 8)]


def test_workers_share_out_cores_and_gpus():
    assert workers.slots([0, 1, 4, 5, 6], 5, [], 2) == [
        "taskset -c 0,1 env LOKY_MAX_CPU_COUNT=2 OMP_NUM_THREADS=2",
        "taskset -c 4,5,6 env LOKY_MAX_CPU_COUNT=3 OMP_NUM_THREADS=3",
    ]
    crowded = [slot.split() for slot in workers.slots([0, 1], 2, ["3", "5"], 4)]
    assert [(words[2], words[-1][-1]) for words in crowded] == [("0", "3"), ("0", "5"), ("1", "3"), ("1", "5")]
    assert [slot.split()[-1] for slot in workers.slots(list(range(64)), 4, [], 2)] == ["OMP_NUM_THREADS=2"] * 2


@linux_only
@pytest.mark.parametrize(("cores", "memory", "at_once"), [(3, 100e9, 3), (3, 4.5e9, 2), (1, 100e9, 1)])
def test_a_containers_limits_bound_the_workers(cores, memory, at_once, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    monkeypatch.setattr(machine, "free_memory", lambda: memory)
    jobs = select({"TASKS": "pen-human-v0", "TABLES": "4"}, [], tmp_path)
    for job in jobs:
        job.words = ["true"]
        job.log.parent.mkdir(parents=True)
    workers.run_here(jobs, None, on_gpus=False)
    assert capsys.readouterr().err.startswith(f"{at_once} at a time") and all(job.log.exists() for job in jobs)


def test_a_gpu_that_torch_cannot_use_is_one_error(tmp_path, monkeypatch):
    def old_driver(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch, "ones", old_driver)
    with pytest.raises(UserError, match="--no-cuda"):
        launch.main({"TASKS": "pendulum-random-generated", "VARIANTS": "joint", "RUNS_DIR": str(tmp_path)}, [])
    assert not any(tmp_path.iterdir())


def run_in_this_process(jobs, *_):
    for job in jobs:
        sajrip_continuous.train(flags.parse(sajrip_continuous.Args, argv=job.words[2:]))


@pytest.fixture
def grid(tmp_path, monkeypatch):
    """run_all.sh for one variant and seed, without its processes. Returns the exit status."""
    monkeypatch.setattr(workers, "run_here", run_in_this_process)
    places = {"RUNS_DIR": str(tmp_path / "runs"), "REPORT_DIR": str(tmp_path / "report"), "VARIANTS": "joint", "SEEDS": "0"}
    return lambda tasks, *extra: launch.main(places | {"TASKS": tasks}, list(map(str, extra)))


def test_an_env_that_cannot_be_made_stops_no_other_task(grid, tmp_path, monkeypatch):
    (tmp_path / "unplugged.py").write_text("raise ZeroDivisionError('no licence')")
    monkeypatch.syspath_prepend(tmp_path)
    assert grid("unplugged:Plant-v0 pendulum-random-generated", *SHORT) == 1
    assert "no licence" in (tmp_path / "runs/joint/unplugged-Plant-v0/seed0/log.txt").read_text()
    assert "(n=1)†‡" in (tmp_path / "report/report.md").read_text(encoding="utf-8")


def test_a_grid_without_a_simulator_succeeds(grid, tmp_path):
    np.savez(tmp_path / "log.npz", **random_arrays(4, 2, rows=200))
    assert grid("none", *SHORT, "--dataset-path", tmp_path / "log.npz") == 0
    agreement = result(tmp_path / "runs/joint/none/seed0")["verdict"]["critic_agreement"]
    assert f"| {agreement:.3g} ± 0 |" in (tmp_path / "report/report.md").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_on_a_minari_folder_counts_as_finished(grid, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("Pendulum-v1"))
    env.reset(seed=0)
    for torque in np.linspace(-2, 2, 200, dtype=np.float32):
        env.step(torque[None])
    env.create_dataset("swing-v0")
    assert grid("none", *SHORT, "--dataset-path", tmp_path / "swing-v0") == 0


def test_a_run_of_the_first_release_counts_or_resumes_but_lends_no_flags(grid, tmp_path, capsys):
    with tarfile.open(ROOT / "tests" / "stored" / "format1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "runs/joint/pendulum-random-generated/seed0"
    folder.parent.mkdir(parents=True)
    (tmp_path / "run").rename(folder)
    same = ["pendulum-random-generated", *SHORT, "--dataset-path", tmp_path / "data.hdf5"]
    same += ["--warm-start-steps", 5, "--batch-size", 16]
    assert grid(*same, "--eval-frequency", 4, "--total-timesteps", 12) == 0 and "0 of 1 runs left" in capsys.readouterr().err
    with pytest.raises(UserError, match="--eval-frequency 4"):  # a script on its own would take it from the checkpoint
        grid(*same, "--total-timesteps", 16)
    assert grid(*same, "--eval-frequency", 4, "--total-timesteps", 16) == 0
    assert result(folder)["args"]["total_timesteps"] == 16


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Stand-ins for Slurm's commands, with arrays of at most 4 jobs, each of which dies before its script starts."""
    (tmp_path / "scontrol").write_text("#!/bin/sh\necho 'MaxArraySize            = 4'")
    (tmp_path / "sbatch").write_text(f"""#!{sys.executable} -S
import json, sys
options = dict(word.partition("=")[::2] for word in sys.argv[1:])
size = int(options["--array"].split("%")[0][2:]) + 1
if size > 4 or "--partition" in options:
    sys.exit("sbatch: error: Batch job submission failed")
with open({str(tmp_path / "calls")!r}, "a") as calls:
    print(json.dumps([size, options.get("--dependency"), "--wait" in options]), file=calls)
for i, line in enumerate(sys.stdin.read().splitlines()[3:-1]):
    path = "%".join(part.replace("%a", str(i)) for part in options["--output"].split("%%"))
    with open(path, options["--open-mode"][0]) as output:
        print("slurmstepd: killed", line, file=output)
print(f"{{70 + size}};cluster")
""")
    for name in ("scontrol", "sbatch"):
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return {"SLURM": "1", "TASKS": "pendulum-random-generated", "TABLES": "4", "RUNS_DIR": str(tmp_path / "100%all")}


@linux_only
def test_slurm_gets_arrays_that_it_accepts_and_writes_to_the_runs_logs(slurm, tmp_path):
    assert launch.main(slurm, []) == 1
    calls = list(map(json.loads, (tmp_path / "calls").read_text().splitlines()))
    assert calls == [[4, None, False], [2, "afterany:74", True]]
    for job in select(slurm, [], tmp_path / "100%all"):
        assert job.log.read_text().count("slurmstepd: killed") == 1 and job.command in job.log.read_text()
    with pytest.raises(UserError, match="sbatch refused"):
        launch.main(slurm | {"SBATCH_ARGS": "--partition=nowhere"}, [])


@linux_only
def test_a_grid_goes_on_past_failures_and_skips_only_its_own_results(tmp_path):
    runs = tmp_path / "it's $(my) runs"
    choice = {"VARIANTS": "joint gaussian-basic", "TASKS": "no-such-task-v0 pendulum-random-generated", "SEEDS": "0"}
    env = os.environ | choice | {"RUNS_DIR": str(runs), "PYTHON": sys.executable, "WORKERS": "1"}
    blocked = runs / "joint" / "pendulum-random-generated" / "seed0"
    blocked.mkdir(parents=True)
    (blocked / "checkpoint.pt").write_text("not a checkpoint")

    def run_all(**more):
        command = ["bash", ROOT / "benchmark" / "run_all.sh", *SHORT]
        return subprocess.run(command, env=env | more, cwd=tmp_path, capture_output=True, text=True)

    first = run_all()
    assert first.returncode == 1 and first.stderr.startswith("4 of 4 runs left") and "3 of 4 runs failed" in first.stderr
    assert str(blocked / "log.txt") in first.stderr and "damaged" in (blocked / "log.txt").read_text()
    assert "(n=1)†‡" in (tmp_path / "report" / "report.md").read_text()

    (blocked / "checkpoint.pt").unlink()
    (line,) = run_all(DRY_RUN="1", TASKS="pendulum-random-generated").stdout.splitlines()
    subprocess.run(["bash", "-c", line], check=True)
    assert result(blocked)["args"]["exp_name"] == "joint"
    for extra, finished in [
        ([], True),
        (["--total-timesteps", "8"], False),
        (["--gamma", "0.9"], False),
        (["--no-compile"], True),
    ]:
        assert [job.is_finished() for job in select(choice, SHORT + extra, runs)[2:]] == [finished] * 2
