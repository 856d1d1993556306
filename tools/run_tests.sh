#!/usr/bin/env bash
# Run the test suite; arguments go to pytest.
cd "$(dirname "${BASH_SOURCE[0]}")/.." && exec tools/env.sh python -m pytest "$@"
