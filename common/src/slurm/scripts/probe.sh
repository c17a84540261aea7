# shellcheck shell=sh
# A step that tells what each node shows of the job's GPUs. Each line starts with the node. It opens no device itself.

nvidia=/proc/driver/nvidia amd=/sys/module/amdgpu/drivers/pci:amdgpu

# Under ConstrainDevices, the GPUs of other jobs. Their files are in /dev, or beside those that gres.conf names.
print_closed() {
  stems=$(echo "$conf" | sed -n 's|.*[Ff][Ii][Ll][Ee]="*\(/[^][ ,"]*[^][ ,"0-9]\).*|\1|p' | sort -u)
  for stem in /dev/nvidia /dev/dri/renderD $stems; do
    for file in "$stem"[0-9]*; do
      [ ! -c "$file" ] || [ -r "$file" ] || echo "closed $file"
    done
  done
}

print_driver() {
  grep -Hs -e '^GPU UUID' -e '^Device Minor' -e '^GPU Excluded' $nvidia/gpus/*/information
  grep -Hs . $amd/*/current_compute_partition
  for path in "$nvidia"/capabilities/gpu*/mig/gi* "$amd"/*/drm/renderD*; do
    [ ! -e "$path" ] || echo "$path"
  done
}

# A large site has a line for each node, and every node of a gang answers.
conf=$(print_gres_conf | sed "/$SLURMD_NODENAME/b
/[Nn]ode[Nn]ame=[^[ ]* /d")
{
  echo "CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-}"
  echo "$conf" | sed 's/^/conf /'
  print_closed
  # First, since the driver learns a GPU's UUID when that is first used.
  if command -v nvidia-smi >/dev/null; then
    timeout 10 nvidia-smi -L | sed 's/^/smi /'
  fi
  print_driver | sed 's/^/driver /'
} | sed "s/^/$SLURMD_NODENAME /"
