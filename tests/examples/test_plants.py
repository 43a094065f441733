import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

from examples import basin, greenhouse, recording, tank

PLANTS = [
    pytest.param(tank, "Tank-v0", tank.pi_controller, id="tank"),
    pytest.param(greenhouse, "Greenhouse-v0", greenhouse.thermostats, id="greenhouse"),
    pytest.param(basin, "Basin-v0", basin.oxygen_controller, id="basin"),
]


@pytest.fixture
def write(monkeypatch):
    """The command line, on two episodes."""

    def run(path, plant=tank, env_id="Tank-v0", logged=tank.pi_controller):
        monkeypatch.setattr(sys, "argv", ["plant", str(path)])
        recording.main(env_id, logged, plant.model_based, 2, plant.COLUMNS, plant.DT)

    return run


def test_the_tanks_command_gives_the_documented_log(tmp_path):
    command = [sys.executable, "-m", "examples.tank", tmp_path / "tank.npz"]
    lines = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.splitlines()
    assert [line.split()[-1] for line in lines[1:]] == ["-691", "-97"]
    assert np.load(tmp_path / "tank.npz")["observations"].shape == (48_000, 6)


@pytest.mark.parametrize(("plant", "env_id", "logged"), PLANTS)
def test_the_table_holds_exactly_what_the_arrays_do(plant, env_id, logged, write, tmp_path):
    for name in "log.csv", "log.npz":
        write(tmp_path / name, plant, env_id, logged)
    table, log = pd.read_csv(tmp_path / "log.csv", parse_dates=["time"]), np.load(tmp_path / "log.npz")
    expected = np.column_stack([log[key] for key in ("observations", "actions", "rewards", "terminals")])
    np.testing.assert_array_equal(table.iloc[:, 2:].to_numpy(np.float32), expected.astype(np.float32))
    assert table.iloc[:, 0].tolist() == [0] * (len(table) // 2) + [1] * (len(table) // 2)
    assert set(table["time"].diff().dt.total_seconds()[1:]) == {plant.DT}


@pytest.mark.parametrize(("plant", "env_id", "logged"), PLANTS)
def test_the_model_based_controller_wins_every_episode(plant, env_id, logged):
    logs = [recording.record(f"{plant.__name__}:{env_id}", controller, 5) for controller in (logged, plant.model_based)]
    assert not any(log["terminals"].any() for log in logs)
    mediocre, good = (log["rewards"].reshape(5, -1).sum(axis=1) for log in logs)
    assert (good > mediocre).all()


def test_a_trip_is_fined_and_ends_its_shift():
    log = recording.record("Tank-v0", lambda rng: lambda s: np.array([100, 3000]), 2)
    table = pd.read_csv(io.StringIO(recording.as_csv(log, tank.COLUMNS, tank.DT)))
    last = table.groupby("shift").tail(1)
    assert len(last) == table["tripped"].sum() == last["tripped"].sum() == 2 and (last["reward"] < -5000).all()


def test_a_boiler_left_on_with_the_vents_shut_kills_the_crop():
    log = recording.record("Greenhouse-v0", lambda rng: lambda s: np.array([2000, 0, 0]), 1)
    assert log["terminals"][-1] and log["rewards"][-1] < -4900 and log["observations"][-1, 0] > 44


def test_a_basin_without_air_breaches_its_permit():
    log = recording.record("Basin-v0", lambda rng: lambda s: np.zeros(2), 1)
    assert log["terminals"][-1] and log["rewards"][-1] < -5000 and log["observations"][-1, 0] > 14


@pytest.mark.parametrize(("name", "message"), [("old.csv", "exists"), ("old.npz", "exists"), ("new.txt", ".csv or .npz")])
def test_a_refusal_leaves_the_folder_as_it_was(name, message, write, tmp_path, capsys):
    before = {tmp_path / "old.csv": "mine", tmp_path / "old.npz": "mine too"}
    for path, text in before.items():
        path.write_text(text)
    with pytest.raises(SystemExit):
        write(tmp_path / name)
    assert message in capsys.readouterr().err and {path: path.read_text() for path in tmp_path.iterdir()} == before
