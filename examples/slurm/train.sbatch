#!/bin/bash
#SBATCH --job-name=train
#SBATCH --gpus=1
#SBATCH --time=12:00:00
#SBATCH --requeue

# First, on the login node and with the same STEPWATCH_HOME:
#     nohup stepwatch daemon --webhook URL > stepwatch.log 2>&1 &

# A folder that the login node and every compute node can see.
export STEPWATCH_HOME="${STEPWATCH_HOME:-$HOME/.stepwatch}"
# Write files only: open no connection, and start no daemon inside the job.
export STEPWATCH_SPOOL_ONLY=1

srun stepwatch run train.py "$@"
