"""The changes that researchers make, each on a copy of the script."""

import importlib.util
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from helpers import CPU, ROOT, TINY, assert_same_training, progress, result

import sajrip_continuous
from benchmark.baselines.synthetic import random_task
from d4rl_tasks import UserError
from sajrip_utils import checkpoints, export, settings

SOURCE = (ROOT / "sajrip_continuous.py").read_text(encoding="utf-8")
FC2, FORWARD = "self.fc2 = nn.Linear(hidden[0], hidden[1])", "        x = F.leaky_relu_(self.norm1("
IN_INIT, IN_UPDATE = "    def update(self", "        # The target networks follow"
SMALL = {"hidden_sizes": (32, 24), "num_smooth_states": 9}


@pytest.fixture
def changed(tmp_path, monkeypatch):
    def load(*replacements):
        text = SOURCE
        for old, new in replacements:
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        (path := tmp_path / "sajrip_continuous.py").write_text(text, encoding="utf-8")
        spec = importlib.util.spec_from_file_location("changed_script", path)
        monkeypatch.setitem(sys.modules, spec.name, script := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(script)
        return script

    return load


def adding(anchor, *lines):
    return anchor, "".join(f"        {line}\n" for line in lines) + anchor


def assert_resumes_exactly(train, script, **flags):
    train("halves", script, **SMALL | flags, total_timesteps=7)
    halves, whole = train("halves", script, **SMALL | flags), train("whole", script, **SMALL | flags)
    assert_same_training(halves, whole)
    assert progress(halves) == progress(whole) and (whole / "policy.pt2").exists()
    return checkpoints.read(whole)


DOUBLED = "class Doubled(nn.Linear):\n    def forward(self, x):\n        return 2 * super().forward(x)\n\n\nclass MLP("
SEQUENTIAL = "self.layers = nn.Sequential(nn.Linear(inputs, 9), nn.LayerNorm(9), nn.Tanh(), nn.Linear(9, outputs))"
NETWORKS = {
    "subclass": [("class MLP(", DOUBLED), (FC2, FC2.replace("nn.Linear", "Doubled"))],
    "sequential": [(FC2, SEQUENTIAL), (FORWARD, f"        return self.layers(torch.cat(inputs, dim=-1))\n{FORWARD}")],
    "spectral norm": [(FC2, "self.fc2 = nn.utils.parametrizations.spectral_norm(nn.Linear(*hidden))")],
    "old spectral norm": [(FC2, "self.fc2 = nn.utils.spectral_norm(nn.Linear(*hidden))")],
    "dropout": [("        return self.fc3(x)", "        return self.fc3(F.dropout(x, 0.5, self.training))")],
    "batch statistics": [("        return self.fc3(x)", "        return self.fc3(x - x.mean(dim=0))")],
}


@pytest.mark.parametrize("name", NETWORKS)
def test_another_network_gets_its_own_target(name, changed):
    script, values = changed(*NETWORKS[name]), []
    for fast in (False, True):
        torch.manual_seed(0)
        agent = script.Agent(script.Args(hidden_sizes=(32, 24), compile=False), random_task(11, 3, rows=300), CPU)
        if fast:
            script.speed_up(agent)
        with torch.no_grad():
            values.append(agent.smoothed_value(*agent.noisy_copies(agent.states)))
    assert torch.equal(*values)


@pytest.mark.parametrize(("name", "workers"), [("sequential", 0), ("spectral norm", 1), ("old spectral norm", 0)])
def test_another_network_trains_resumes_and_is_exported(name, workers, changed, train):
    assert_resumes_exactly(train, changed(*NETWORKS[name]), eval_workers=workers)


def test_a_second_group_a_learned_alpha_a_schedule_a_list_of_critics_and_a_counter_are_trained_and_resumed(changed, train):
    script = changed(
        adding(
            IN_INIT,
            "self.log_alpha = nn.Parameter(torch.zeros(()))",
            "self.actor_optimizer.add_param_group({'params': [self.log_alpha], 'lr': 0.1})",
            "self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.q_optimizer, 0.5)",
            "self.critics = [MLP(pair_dim, 1, (8, 8)) for _ in range(2)]",
            "self.critics_optimizers = {'all': torch.optim.SGD(parameters(*self.critics), 0.1, momentum=0.9)}",
            "self.count, self.last_y, self.task = 0, None, task",
        ),
        ("self.alpha * generator_loss", "self.log_alpha.exp() * generator_loss"),
        adding(
            IN_UPDATE,
            "self.schedule.step()",
            "descend(self.critics_optimizers['all'], sum(q(s, a).square().mean() for q in self.critics))",
            "self.count, self.last_y = self.count + 1, y if self.last_y is None else (self.last_y + y) / 2",
            "logs |= {'charts/count': torch.tensor(self.count), 'extra/qf_loss': self.last_y.mean()}",
        ),
    )
    saved = assert_resumes_exactly(train, script)
    assert saved["others"]["log_alpha"] < -0.3 and saved["others"]["q_optimizer"][0]["lr"] == pytest.approx(3e-4 / 2**12)
    rows = progress(train("whole", script, **SMALL))
    assert [float(row["count"]) for row in rows] == [2.5, 6.5, 10.5]  # the means of 1-4, 5-8 and 9-12
    assert rows[0]["extra/qf_loss"] != rows[0]["qf_loss"]


@pytest.mark.parametrize(
    "line",
    [
        "self.extra = __import__('collections').deque()",
        "self.extra = [__import__('numpy').random.default_rng(0)]",
        "self.extra = torch.optim.Adam([nn.Parameter(torch.zeros(1))])",
    ],
)
def test_what_a_checkpoint_cannot_hold_is_refused_by_name(line, changed, train, tmp_path):
    with pytest.raises(UserError, match=r"Agent\.extra"):
        train(script=changed(adding(IN_INIT, line)))
    assert not (tmp_path / "run").exists()


def test_a_run_records_its_scripts_code(changed, train, monkeypatch):
    monkeypatch.setattr(export, "export_policy", lambda *_: None)
    unchanged = settings.script_hash(sajrip_continuous)
    commented = result(train("a", changed(("# Eq. 9", "# Equation nine")), **SMALL))
    other_loss = changed(("F.mse_loss(q1, y)", "F.huber_loss(q1, y)"))
    huber, mixed = result(train("b", other_loss, **SMALL)), result(train("a", other_loss, **SMALL, total_timesteps=16))
    assert commented["script_sha256"] == unchanged
    assert len({unchanged, huber["script_sha256"], mixed["script_sha256"]}) == 3


def test_the_file_pasted_into_a_notebook(tmp_path):
    """With workers, and also on an env that only the notebook knows."""
    np.savez(tmp_path / "log.npz", observations=np.ones((9, 3)), next_observations=np.ones((9, 3)), **ONE_STEP)
    cell = f"""
import gymnasium
gymnasium.register("Mine-v0", lambda: gymnasium.make("Pendulum-v1"))
flags_ = {TINY | SMALL | {"total_timesteps": 4}}
one, two = (train(Args(**flags_ | dict(eval_workers=workers))) for workers in (0, 1))
assert one["episodic_return"] == two["episodic_return"] < 0 and one["script_sha256"] == two["script_sha256"]
print("then", file=__import__("sys").stderr)
assert train(Args(**flags_ | dict(env_id="Mine-v0", dataset_path="log.npz", eval_workers=1)))["episodic_return"] < 0
"""
    program = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{SOURCE.split('if __name__')[0]}{cell}"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ["a worker cannot" in part for part in done.stderr.split("then\n")] == [False, True]


ONE_STEP = {"actions": np.linspace(-1, 1, 9), "rewards": np.ones(9), "terminals": np.ones(9, bool)}


def test_train_from_a_sweep_tool(tmp_path):
    def torch_settings():
        return torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision, torch.get_num_threads()

    values = TINY | {"run_dir": str(tmp_path), "gamma": np.float64(0.9), "seed": np.int64(1), "hidden_sizes": [8, 8]}
    before, returned = torch_settings(), []
    thread = threading.Thread(target=lambda: returned.append(sajrip_continuous.train(sajrip_continuous.Args(**values))))
    thread.start(), thread.join()
    assert returned == [result(tmp_path)] and checkpoints.read(tmp_path)["args"]["gamma"] == 0.9
    assert torch_settings() == before


@pytest.mark.parametrize(
    "bad", [{"gamma": 1.5}, {"batch_size": 2.5}, {"matching": "both"}, {"hidden_sizes": (0, 4)}, {"cuda": "no"}, {"recipe": "x"}]
)
def test_train_checks_its_arguments(bad, train):
    with pytest.raises(UserError, match=f"--{next(iter(bad)).replace('_', '-')} must be"):
        train(**bad)


def test_the_examples_in_the_docs(changed, tmp_path, monkeypatch):
    """Its diffs apply to the script, and its sweep then runs."""
    page = (ROOT / "docs" / "changing.md").read_text(encoding="utf-8")
    diffs = [diff.splitlines(keepends=True) for diff in re.findall(r"```diff\n(.*?)```", page, re.DOTALL)]
    script = changed(*(["".join(line[1:] for line in diff if line[0] != skip) for skip in "+-"] for diff in diffs))
    monkeypatch.setitem(sys.modules, "my_sajrip", script)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace("2_000", "2, eval_episodes=1, eval_workers=0"), {})
    assert len(diffs) == 2 and [bool(progress(run)[0]["cloning_loss"]) for run in tmp_path.glob("runs/sweep/*")] == [True] * 2
