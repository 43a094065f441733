"""run_all.sh: which runs it makes, and how it starts and skips them."""

import os
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT, result

from benchmark.grid import launch
from benchmark.grid.jobs import select
from d4rl_tasks import UserError

SHORT = shlex.split("--total-timesteps 4 --batch-size 8 --num-smooth-states 2 --eval-episodes 1 --no-cuda")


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
    ("environ", "flags", "message"),
    [
        ({"TABLES": "2"}, [], "choices are 1 3 4"),
        ({"VARIANTS": "jiont"}, [], "jiont"),
        ({"TABLES": "4", "VARIANTS": "joint"}, [], "none of"),
        ({}, ["--seed=3"], "SEEDS"),
        ({}, ["--gamma", "2"], "--gamma"),
        ({"VARIANTS": "joint"}, ["--dataset-path", "x"], "one task"),
    ],
)
def test_bad_choices_are_refused(environ, flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        select(environ, flags, tmp_path)


def test_workers_share_out_cores_and_gpus():
    assert launch.slots([0, 1, 4, 5, 6], [], 2) == [
        "taskset -c 0,1 env OMP_NUM_THREADS=2",
        "taskset -c 4,5,6 env OMP_NUM_THREADS=3",
    ]
    crowded = [slot.split() for slot in launch.slots([0, 1], ["3", "5"], 4)]
    assert [(words[2], words[-1][-1]) for words in crowded] == [("0", "3"), ("0", "5"), ("1", "3"), ("1", "5")]


@pytest.mark.skipif(sys.platform != "linux", reason="the grid runs on Linux")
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
    for flags, finished in [
        ([], True),
        (["--total-timesteps", "8"], False),
        (["--gamma", "0.9"], False),
        (["--no-compile"], True),
    ]:
        assert [job.is_finished() for job in select(choice, SHORT + flags, runs)[2:]] == [finished] * 2
