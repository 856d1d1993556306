#!/usr/bin/env bash
# Run a command in the project's environment, creating it on first use.
# Usage: tools/env.sh CMD [ARG...]     $DAPE_ENV moves the environment (default: .env in the checkout).
set -euo pipefail
root=$(CDPATH= cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
prefix=${DAPE_ENV:-$root/.env}
[ $# -gt 0 ] || { echo "usage: tools/env.sh CMD [ARG...]" >&2; exit 2; }

# An active environment that already has the project and Detectron2 is used as it is.
probe='import sys, importlib.util as u; sys.exit(not all(map(u.find_spec, ["dape_tools", "detectron2"])))'
if command -v dape >/dev/null && python3 -c "$probe" 2>/dev/null; then
  exec "$@"
fi

# Packages in the user's home must not shadow the environment's.
export PYTHONNOUSERSITE=1
stamp="$root $(cat "$root/environment.yml" "$root/setup.py" | cksum)"
if [ "$(cat "$prefix/.dape-stamp" 2>/dev/null)" != "$stamp" ]; then
  echo "Setting up the environment in $prefix" >&2
  bootstrap=$(mktemp -d)
  trap 'rm -rf "$bootstrap"' EXIT
  python3 -m venv "$bootstrap" >&2
  "$bootstrap/bin/pip" install --quiet py-rattler pyyaml uv >&2
  "$bootstrap/bin/python" "$root/tools/create_env.py" "$root/environment.yml" "$prefix" "$stamp" >&2
  rm -rf "$bootstrap"
fi
PATH="$prefix/bin:$PATH" exec "$@"
