import os
from pathlib import Path

import pytest
from helpers import TINY
from hypothesis import settings

import sajrip_continuous

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test touches the user's dataset cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("D4RL_DATASET_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def real_data():
    """A folder of other people's data, which the repository does not ship."""
    if not os.environ.get("SAJRIP_REAL_DATA"):
        pytest.skip("SAJRIP_REAL_DATA is not set")
    return Path(os.environ["SAJRIP_REAL_DATA"])


@pytest.fixture
def train(tmp_path):
    """Run a script's `train` for a few small updates on the pendulum, and return the run folder."""

    def run(name="run", script=sajrip_continuous, **changes):
        script.train(script.Args(**TINY | {"run_dir": tmp_path / name} | changes))
        return tmp_path / name

    return run
