#!/usr/bin/env bash
# On a machine with a GPU: run the CUDA tests, then the speed benchmark. Further flags go to the benchmark.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-python}

"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "error: PyTorch finds no CUDA device")'
"$python" -m pytest tests/scripts/test_cuda.py
"$python" -m benchmark.update_speed "$@"
