# shellcheck shell=sh
# The start of every script on the login host.

PATH=${BIN_DIR:+$BIN_DIR:}$PATH

# Slurm's commands take options from the environment, and what we ask for must win.
for variable in $(env | sed -nE 's/^((SLURM|SBATCH|SQUEUE|SRUN|SCANCEL|SCONTROL|SACCTMGR)_[A-Z0-9_]*)=.*/\1/p'); do
  case $variable in
  SLURM_CONF | SLURM_CONF_SERVER | SLURM_JWT) ;;
  *) unset "$variable" ;;
  esac
done
unset SSH_ORIGINAL_COMMAND
export PATH LC_ALL=C SLURM_TIME_FORMAT=%s

# The home directory may be missing, and a banner may lack its last newline.
cd / || exit
echo

# ask TAG COMMAND...: marks each line of the command's output, which also stays in $answer.
ask() {
  tag=$1
  shift
  answer=$("$@" 2>&1 </dev/null)
  code=$?
  printf '%s\n' "$answer" | sed 's/^/@ksi |/'
  printf '@ksi exit %s %s\n' "$code" "$tag"
  return "$code"
}
