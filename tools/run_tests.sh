#!/usr/bin/env bash
# Run the test suite, on up to four cores; arguments go to pytest.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
CDPATH= cd "$(dirname "${BASH_SOURCE[0]}")/.." &&
  exec tools/env.sh python -m pytest -n auto --maxprocesses 4 --dist worksteal "$@"
