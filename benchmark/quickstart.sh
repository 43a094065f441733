#!/usr/bin/env bash
# Learn to swing a pendulum up from a log of random actions: the real script at its defaults, and no download.
# Further flags go to the script, as in: bash benchmark/quickstart.sh --seed 1
set -euo pipefail

exec "${PYTHON:-python}" "$(dirname "${BASH_SOURCE[0]}")/../sajrip_continuous.py" \
    --env-id pendulum-random-generated --exp-name quickstart "$@"
