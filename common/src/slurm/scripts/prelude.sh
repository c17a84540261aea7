# shellcheck shell=sh
# The start of every script on the login host. Here and on the nodes, the usual way starts few processes.

PATH=${BIN_DIR:+$BIN_DIR:}$PATH

# Slurm's commands take options from the environment, and what we ask for must win.
case $(export -p) in *SLURM_* | *SBATCH_* | *SQUEUE_* | *SRUN_* | *SCANCEL_* | *SCONTROL_* | *SACCT*)
  for variable in $(env | sed -nE 's/^((SLURM|SBATCH|SQUEUE|SRUN|SCANCEL|SCONTROL|SACCT|SACCTMGR)_[A-Z0-9_]*)=.*/\1/p'); do
    case $variable in
    SLURM_CONF | SLURM_CONF_SERVER | SLURM_JWT) ;;
    *) unset "$variable" ;;
    esac
  done
  ;;
esac
unset SSH_ORIGINAL_COMMAND
export PATH LC_ALL=C SLURM_TIME_FORMAT=%s

# The home directory may be missing, and a banner may lack its last newline.
cd / || exit
echo

# each_line COMMAND TEXT: runs the command with the text's lines that are not empty as its arguments.
each_line() {
  set -f
  IFS='
'
  # shellcheck disable=SC2086
  set -- "$1" $2
  unset IFS
  set +f
  "$@"
}

mark_lines() {
  printf '@ksi |%s\n' "$@"
}

# ask TAG COMMAND...: marks each line of the command's output, which also stays in $answer.
ask() {
  tag=$1
  shift
  answer=$("$@" 2>&1 </dev/null)
  code=$?
  each_line mark_lines "$answer"
  printf '@ksi exit %s %s\n' "$code" "$tag"
  return "$code"
}
