#!/usr/bin/env bash
# Run the same line on both machines, in any order:
#   launch/two_machines.sh ADDRESS_OF_THE_FIRST[:PORT] RUN_FOLDER RECIPE [KEY=VALUE ...]
set -eu
if [ $# -lt 3 ]; then
    sed -n '2,3s/^# //p' "$0" >&2
    exit 2
fi

# If the second machine is lost, run the line there again. The first waits for it, and both resume.
exec safedist launch "${@:3}" "run.output_dir=$2" --resume auto \
    --nnodes 2 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint "$1" --rdzv-id two-machines
