import os
from pathlib import Path

import pytest


@pytest.fixture
def real_data():
    """A folder of other people's data, which the repository does not ship."""
    if not os.environ.get("SAJRIP_REAL_DATA"):
        pytest.skip("SAJRIP_REAL_DATA is not set")
    return Path(os.environ["SAJRIP_REAL_DATA"])
