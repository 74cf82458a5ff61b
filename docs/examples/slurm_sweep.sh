#!/bin/bash
# One search, shared by the tasks of a SLURM array. Submit it from a folder that all nodes see:
#
#     sbatch slurm_sweep.sh train.py --epochs 10
#
# Every task runs the same command, and takes trials until 64 have been taken in all. When a task
# reaches its time limit or is preempted, its trial is left for another. Submit the script again to
# finish what remains; no finished trial is repeated.
#
# The tasks keep out of each other's trials by file locks, which must reach across nodes. They do
# on NFS and GPFS, and on Lustre if it is mounted with `flock`, not `localflock`.
#
#SBATCH --job-name=sweep
#SBATCH --array=1-8
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@60
#SBATCH --output=sweep-%A-%a.out

# With exec, SLURM's SIGTERM goes to the sweep, which ends its trial and keeps the log whole.
exec olympus-obs sweep --dir runs/search --minimize validation_loss --trials 64 --prune \
    --vary lr=0.0001..0.1:log "$@"
