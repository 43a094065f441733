"""Minari datasets that the tests record."""

import json

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from d4rl_tasks import UserError, load_task

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author, a description and so on


class Boiler(gym.Env):
    """Its keys are not in alphabetical order."""

    observation_space = Dict([("speed", Box(0, 9, (1,))), ("heat", Box(100, 109, (1,)))])

    def __init__(self, actions="box"):
        self.action_space = {"box": Box(-1, 1, (2,)), "dict": Dict(a=Box(-1, 1), b=Box(-1, 1)), "discrete": Discrete(2)}[actions]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return {"speed": np.float32([0]), "heat": np.float32([100])}, {}

    def step(self, action):
        self.t += 1
        return {"speed": np.float32([self.t]), "heat": np.float32([100 + self.t])}, float(self.t), False, False, {}


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Record two episodes of five steps, change the env's spec, and give the dataset's folder."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def run(name="mine/boiler-v0", actions="box", **changes):
        spec = gym.envs.registration.EnvSpec("Boiler-v0", f"{__name__}:Boiler", max_episode_steps=5, kwargs={"actions": actions})
        env = minari.DataCollector(gym.make(spec))
        env.action_space.seed(0)
        for seed in range(2):
            env.reset(seed=seed)
            for _ in range(5):
                env.step(env.action_space.sample())
        env.create_dataset(name)
        env.close()
        path = tmp_path / name / "data" / "metadata.json"
        metadata = json.loads(path.read_text())
        path.write_text(json.dumps(metadata | {"env_spec": json.dumps(json.loads(metadata["env_spec"]) | changes)}))
        return tmp_path / name

    return run


def test_a_dicts_columns_keep_the_order_that_the_simulator_gives(record):
    record()
    task = load_task("mine/boiler-v0")
    assert task.transitions.observations[:2].tolist() == [[0, 100], [1, 101]]
    assert task.simulator.make().reset(seed=0)[0].tolist() == [0, 100]
    assert task.data["episodic_return"] == 15 and not task.transitions.terminals.any()


def test_an_id_with_no_namespace_and_its_folder(record):
    folder = record("boiler-v0")
    by_id, by_folder = load_task("boiler-v0"), load_task("none", folder)
    np.testing.assert_equal(by_folder.transitions, by_id.transitions)
    np.testing.assert_equal(load_task("none", by_folder.data["path"]).transitions, by_id.transitions)  # as a run finds it again


@pytest.mark.parametrize(("wrapper", "has_simulator"), [("Monitor", True), ("ClipAction", True), ("ScaleReward", False)])
def test_only_wrappers_that_change_nothing_are_left_out(wrapper, has_simulator, record):
    record(additional_wrappers=[{"name": wrapper, "entry_point": f"not_installed:{wrapper}", "kwargs": {}}])
    assert (load_task("mine/boiler-v0").simulator is not None) == has_simulator


def test_an_env_that_cannot_be_built_is_explained(record, capsys):
    record(entry_point="my_lost_module:Boiler")
    task = load_task("mine/boiler-v0")
    assert task.simulator is None and task.data["rows"] == 10 and "my_lost_module" in capsys.readouterr().err


def test_dict_actions_train_and_discrete_ones_do_not(record):
    assert load_task("none", record(actions="dict")).transitions.actions.shape == (10, 2)
    with pytest.raises(UserError, match="discrete actions"):
        load_task("none", record("mine/other-v0", actions="discrete"))


def test_an_episode_without_its_last_observation_loses_one_step(record):
    with h5py.File(record() / "data" / "main_data.hdf5", "r+") as file:
        for column in file["episode_0/observations"].values():
            column.resize(5, axis=0)
    assert load_task("mine/boiler-v0").transitions.next_observations[:, 0].tolist() == [1, 2, 3, 4, 1, 2, 3, 4, 5]


def test_a_real_minari_dataset(real_data, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(real_data / "minari"))
    task = load_task("D4RL/door/human-v2")
    assert task.transitions.observations.shape == (6729, 39) and task.reference and not task.data["official"]
    env = task.simulator.make()
    env.reset(seed=0)
    observation, reward, *_ = env.step(np.zeros(28, np.float32))
    assert reward == pytest.approx(-0.1 * np.linalg.norm(observation[35:38]) - 0.1 * 1.57**2, abs=0.01)
