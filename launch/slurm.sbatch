#!/usr/bin/env bash
# sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=64 launch/slurm.sbatch RECIPE [KEY=VALUE ...]
#SBATCH --job-name=safedist
#SBATCH --ntasks-per-node=1
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# A requeued job keeps its id, and so finds its own checkpoints.
# A cluster's KillOnBadExit or WaitTime would end a node that is still saving, and turn an error's status into 143.
srun --kill-on-bad-exit=0 --wait=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    safedist launch "${1:?give a recipe}" "run.output_dir=runs/slurm-$SLURM_JOB_ID" "${@:2}" --resume auto \
    --nnodes "$SLURM_JOB_NUM_NODES" --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
    --rdzv-endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))"
status=$?

# 143: the time limit is near, and the run is saved. After scancel or preemption, Slurm ends this script itself.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
