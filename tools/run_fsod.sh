#!/usr/bin/env bash
# Base training, K-shot adaptation, evaluation and the table. See `tools/run_fsod.sh --help`.
exec "$(dirname "${BASH_SOURCE[0]}")/env.sh" dape fsod "$@"
