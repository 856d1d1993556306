#!/usr/bin/env bash
# Run the test suite; arguments go to pytest.
CDPATH= cd "$(dirname "${BASH_SOURCE[0]}")/.." && exec tools/env.sh python -m pytest "$@"
