#!/usr/bin/env bash
# On a machine with a GPU: run the CUDA tests, then the speed benchmark. Further flags go to the benchmark.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-python}

"$python" - <<'PYTHON'
from d4rl_tasks import UserError, plain_errors
from sajrip_utils import devices

with plain_errors():
    if devices.choose(cuda=True).type != "cuda":
        raise UserError("PyTorch finds no CUDA device")
PYTHON
"$python" -m pytest tests/scripts/test_cuda.py
"$python" -m benchmark.update_speed "$@"
