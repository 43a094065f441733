"""Checks against the original `gym` and `d4rl` packages. They run only where those are installed (docs/tasks.md)."""

import importlib.util

import numpy as np
import pytest

from benchmark.baselines.synthetic import random_arrays
from d4rl_tasks import is_adroit, load_task
from d4rl_tasks.data import generate
from d4rl_tasks.data.catalog import CATALOG
from d4rl_tasks.envs.original_d4rl import OldGymEnv

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("d4rl"), reason="needs the original d4rl package")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path))
    return tmp_path


def assert_equal_to_qlearning_dataset(env_id, arrays, cache):
    """For a file in D4RL's cache: a user's own file keeps a last row that is terminal."""
    path = cache / CATALOG[env_id].file_name
    generate.save(path, arrays)
    old = OldGymEnv(env_id)
    theirs = old.qlearning_dataset(old.env, old.env.get_dataset(str(path)))
    for key, ours in load_task(env_id).transitions._asdict().items():
        np.testing.assert_array_equal(ours, theirs[key], key)


@pytest.mark.parametrize("has_timeouts", [True, False])
def test_random_logs(has_timeouts, cache):
    arrays = random_arrays(4, 2, rows=20_000)
    if not has_timeouts:
        del arrays["timeouts"]
    assert_equal_to_qlearning_dataset("maze2d-umaze-v1", arrays, cache)


def test_real_logs(real_data, cache):
    files = {path.name.split(".")[0].replace("umaze-v0", "umaze-v2"): path for path in (real_data / "d4rl").glob("*.hdf5")}
    files["maze2d-umaze-v1"] = real_data / "other" / "maze2d-umaze-no-timeouts.hdf5"
    for env_id, path in files.items():
        arrays = OldGymEnv(env_id).env.get_dataset(str(path))
        assert_equal_to_qlearning_dataset(env_id, arrays, cache)


@pytest.mark.parametrize("env_id", [entry.id for entry in CATALOG.values() if entry.url and not is_adroit(entry.id)])
def test_the_catalog_has_d4rls_scores_and_horizons(env_id):
    old = OldGymEnv(env_id)
    assert (old.reference, old.horizon) == (pytest.approx(CATALOG[env_id].reference), CATALOG[env_id].horizon)


@pytest.mark.parametrize("env_id", ["hopper-medium-v2", "maze2d-umaze-v1", "antmaze-umaze-v2"])
def test_a_seed_decides_the_reset_and_nothing_is_printed(env_id, capfd):
    old = OldGymEnv(env_id)
    first, again, other = ([*old.reset(seed=seed)[0], *getattr(old.env, "target_goal", [])] for seed in (1, 1, 2))
    assert first == again != other
    assert capfd.readouterr() == ("", "")
