#!/bin/bash
# Trains on every GPU of two nodes, and goes on after pre-emption or the time limit:
#
#     sbatch examples/slurm.sh train.py --its --arguments
#
# The script needs a `Run` with a `directory` that all nodes share. Override any line below on
# sbatch's command line.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Leave time for two steps and a save.
#SBATCH --signal=USR1@120

# The tasks get this signal too, and the script must outlive them to see how they ended.
trap : TERM

# Once one task has ended, the others get a minute to end too.
srun --wait=60 "${PYTHON:-python}" "$@"
status=$?

# 128 + SIGUSR1: the ranks have saved before the time limit. Slurm requeues a pre-empted job itself.
if [ "$status" = 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
