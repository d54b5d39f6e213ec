#!/bin/bash
# sbatch examples/pretrain.slurm --config base --data prepared/corpus --output runs/base
#
# Five minutes before its time is up, the job saves and requeues itself. The same command then resumes.
#SBATCH --job-name=inkmae
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=6
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1) MASTER_PORT=29500
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE

# SLURM starts the processes itself, so no launcher stands between them and its signals.
# From 22.05 to 23.11, srun does not inherit --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec inkmae pretrain "$@"' - "$@" &
training=$!

# Without --batch, scancel signals the job's steps and leaves this script alone.
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"; wait "$training"; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$training"
