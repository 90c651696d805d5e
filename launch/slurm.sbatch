#!/usr/bin/env bash
# usage: sbatch [--nodes N --ntasks-per-node GPUS --gpus-per-node GPUS --cpus-per-task CPUS ...] \
#          launch/slurm.sbatch CONFIG [key=value ...]
#
# Trains until the run is finished, over as many allocations as that takes. Five minutes before the time limit it
# saves and requeues itself. Submit it from the checkout, or set UPCAST_HOME to that. It installs and downloads
# nothing: run launch/setup and upcast prepare first.
#
#SBATCH --job-name=upcast
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this file, so its own path says nothing.
home=${UPCAST_HOME:-$SLURM_SUBMIT_DIR}
program=${UPCAST_PROGRAM:-$home/build/upcast}
if [[ ! -x $program ]]; then
  echo "error: $program is missing. Run launch/setup, and submit from the checkout or set UPCAST_HOME." >&2
  exit 1
fi
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
if [[ -n ${SLURM_CPUS_PER_TASK-} ]]; then
  # Some releases of Slurm do not hand this from sbatch to srun.
  export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
elif [[ ${SLURM_CPUS_ON_NODE-} == "${SLURM_NTASKS_PER_NODE:-1}" ]]; then
  echo "hint: each rank has one CPU for all of its threads, which is slow. Pass --cpus-per-task to sbatch." >&2
fi

options=(--mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit=0 --wait=60)
# --gpus-per-task alone would hide each rank's GPU from the others, and NCCL cannot reach a hidden GPU. Slurm sets
# this variable only in a job with GPUs, and only in releases that know the option's value.
[[ -z ${SLURM_GPUS_ON_NODE-} ]] || options+=(--gpu-bind=none)
# Slurm sends SIGTERM to the ranks of a job that it ends, and they save. At some sites srun gets one too, which it
# answers by killing them.
[[ $(srun --help 2>&1) != *--ignore-signals* ]] || options+=(--ignore-signals=TERM)

# Not mpirun: its daemons are a step's tasks, so they get that SIGTERM at every site, and kill the ranks.
srun "${options[@]}" "$program" train "$@" &
step=$! warned=false
trap 'signalled=true warned=true; kill -USR1 "$step" 2>/dev/null || true' USR1
trap 'signalled=true' TERM

# A signal interrupts wait.
signalled=true
while $signalled; do
  signalled=false status=0
  wait "$step" || status=$?
done

# The warning came before the ranks could handle it, and so before there was anything to save.
if $warned && ((status == 128 + $(kill -l USR1))); then status=75; fi
# A job that is no longer running was cancelled, or Slurm is requeueing it already.
if ((status == 75)) && [[ $(squeue --noheader --format=%T --jobs="$SLURM_JOB_ID") == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
# srun's own codes, such as 137 for a rank that was killed, all mean "anything else".
[[ $status =~ ^(0|2|3|75)$ ]] || status=1
exit "$status"
