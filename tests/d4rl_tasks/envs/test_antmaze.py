"""Our antmaze against D4RL's maps and real rows of its data."""

import h5py
import mujoco
import numpy as np
import pytest

from d4rl_tasks import make_env

MAPS = {
    "antmaze-umaze-v2": "##### #ROO# ###O# #GOO# #####",
    "antmaze-medium-play-v2": "######## #RO##OO# #OO#OOO# ##OOO### #OO#OOO# #O#OO#O# #OOO#OG# ########",
    "antmaze-large-diverse-v2": "############ #ROOO#OOOOO# #O##O#O#O#O# #OOOOOO#OOO# #O####O###O# #OO#O#OOOOO# ##O#O#O#O### "
    "#OO#OOO#OGO# ############",
}
REST = np.zeros(8)


def centres(env_id, letters):
    rows = MAPS[env_id].split()
    return [(4 * j - 4, 4 * i - 4) for i, row in enumerate(rows) for j, letter in enumerate(row) if letter in letters]


def place(env, xy, velocity=(0, 0), quat=(1, 0, 0, 0)):
    env.unwrapped.set_state(np.array([*xy, 0.75, *quat, 0, 1, 0, -1, 0, -1, 0, 1.0]), np.array([*velocity, *np.zeros(12)]))


def test_real_rows_replay(real_data):
    with h5py.File(real_data / "d4rl" / "antmaze-umaze-v0.subset.hdf5") as file:
        rows = [file[key][::10].astype(np.float64) for key in ("observations", "actions", "next_observations")]
    ant = make_env("antmaze-umaze-v2").unwrapped
    errors = []
    for state, action, next_state in zip(*rows, strict=True):
        mujoco.mj_resetData(ant.model, ant.data)
        ant.set_state(state[:15], state[15:])
        errors.append(abs(ant.step(action)[0] - next_state).max())
    assert np.mean(np.less(errors, 1e-4)) >= 0.99


@pytest.mark.parametrize("env_id", MAPS)
def test_walls_stand_where_the_map_has_them(env_id):
    model = make_env(env_id).unwrapped.model
    walls = model.geom_type == mujoco.mjtGeom.mjGEOM_BOX
    assert sorted(model.geom_pos[walls].tolist()) == sorted([x, y, 1] for x, y in centres(env_id, "#"))
    assert (model.geom_size[walls] == [2, 2, 1]).all()


@pytest.mark.parametrize("env_id", MAPS)
def test_a_wall_stops_the_ant_and_a_corridor_does_not(env_id):
    def pushed(direction):
        env.reset(seed=0)
        place(env, (0, 0))
        env.unwrapped.data.body("torso").xfrc_applied[0] = 12 * direction  # newtons; friction holds about 9
        return max(direction * env.step(REST)[0][0] for _ in range(30))

    env = make_env(env_id)
    assert pushed(-1) < 2 < 3 < pushed(+1)


@pytest.mark.parametrize("env_id", MAPS)
def test_only_the_goal_pays_and_ends(env_id):
    env = make_env(env_id)
    for offset, expected in ((0.45, (1, True)), (0.55, (0, False))):
        env.reset(seed=0)
        place(env, env.unwrapped.goal - [offset, 0])
        assert env.step(REST)[1:3] == expected
    place(env, (0, 0), quat=(0, 1, 0, 0))  # on its back
    assert {env.step(REST)[1:3] for _ in range(10)} == {(0, False)}


@pytest.mark.parametrize("env_id", MAPS)
def test_resets_draw_the_start_and_the_goal(env_id):
    env = make_env(env_id)
    env.reset(seed=0)
    starts, goals = np.hsplit(np.array([[*env.reset()[0], *env.unwrapped.goal] for _ in range(1000)]), [29])
    goals -= centres(env_id, "G")
    assert 0 <= goals.min() < goals.max() <= 1.5
    np.testing.assert_allclose([goals.mean(), goals.std()], [0.75, np.sqrt(1.25 / 12)], atol=0.03)  # U(0, 1) + U(0, 0.5)
    assert abs(starts[:, :3] - [*centres(env_id, "R")[0], 0.75]).max() == pytest.approx(0.1, abs=0.002)
    assert starts[:, 15:].std() == pytest.approx(0.1, abs=0.005)
    np.testing.assert_allclose(np.linalg.norm(starts[:, 3:7], axis=1), 1)
