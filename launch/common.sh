# shellcheck shell=bash
# Sourced by the launch scripts: finds the checkout, and puts the tools that launch/setup chose on PATH.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
options_file=$root/.setup-options

die() {
  printf 'error: %s\n' "$1" >&2
  exit "${2:-1}"
}

# Prints the comment that opens the calling script.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
}

# Sets cuda and mpi as launch/setup last had them.
load_options() {
  cuda=auto mpi=system
  # shellcheck source=/dev/null
  [[ ! -f $options_file ]] || source "$options_file"
}

use_tools() {
  [[ ! -d $root/.conda/conda-meta ]] || PATH=$root/.conda/bin:$PATH
  [[ $mpi == system ]] || PATH=$mpi/bin:$PATH
  export PATH=$root/.venv/bin:$PATH
  # Containers run as root, which Open MPI otherwise refuses.
  ((EUID != 0)) || export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
}

# The number of GPUs that a program started from here would see.
count_gpus() {
  local present visible
  present=$(nvidia-smi -L 2>/dev/null | grep -c '^GPU ' || true)
  if [[ -v CUDA_VISIBLE_DEVICES ]] && ((present > 0)); then
    IFS=, read -ra visible <<<"${CUDA_VISIBLE_DEVICES%%-1}"
    echo "${#visible[@]}"
  else
    echo "$present"
  fi
}
