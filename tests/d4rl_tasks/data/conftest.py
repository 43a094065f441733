import h5py
import numpy as np
import pytest

from d4rl_tasks import load_task


@pytest.fixture
def load(tmp_path):
    def write_and_load(arrays, name="data.hdf5", env_id="Pendulum-v1", **options):
        path = tmp_path / name
        if name.endswith(".npz"):
            np.savez_compressed(path, **arrays)
        else:
            with h5py.File(path, "w") as file:
                for key, value in arrays.items():
                    file.create_dataset(key, data=value, **options)
        return load_task(env_id, path)

    return write_and_load
