# shellcheck shell=bash
# The programs in ECOSYSTEM: which tests need them, and how they get into the lab.

# By the tests' module.
# shellcheck disable=SC2034
declare -A NEEDS=(
  [airflow]=airflow
  [built_in]=''
  [jobset]=jobset
  [jupyterhub]=jupyterhub
  [kueue]=kueue
  [kueue_and_trainer]='kueue trainer jobset'
  [lws]=lws
  [mpi]=mpi-operator
  [nvidia_autodetect]='nvidia-mock nvidia-toolkit nvidia-device-plugin slurm-nvml'
  [nvidia_cdi]='nvidia-mock nvidia-toolkit'
  [nvidia_crio]='nvidia-mock nvidia-toolkit nvidia-device-plugin nvidia-dra-driver cri-o'
  [nvidia_dra]='nvidia-mock nvidia-toolkit nvidia-dra-driver'
  [nvidia_runtime]='nvidia-mock nvidia-toolkit nvidia-device-plugin'
  [ray]=kuberay
  [trainer]='trainer jobset'
  [training_operator]=training-operator
)

# The files of the programs that run on node1 itself. Each test starts those that it needs.
declare -A NODE_FILES=(
  [cri-o]='crio conmon pinns'
  [nvidia-device-plugin]=nvidia-device-plugin
  [nvidia-dra-driver]='gpu-kubelet-plugin deviceclasses.yaml'
  [nvidia-mock]='libnvidia-ml.so nvidia-smi'
  [nvidia-toolkit]='nvidia-container-runtime nvidia-ctk nvidia-cdi-hook'
  [slurm-nvml]=gpu_nvml.so
)

in_lab() { tests/lab/lab run "$@"; }

is_python() { [[ $1 == airflow || $1 == jupyterhub ]]; }

has_program() {
  local file
  if is_python "$1"; then
    [[ -e $ECOSYSTEM/python/bin/$1 ]]
  elif [[ ${NODE_FILES[$1]:-} ]]; then
    for file in ${NODE_FILES[$1]}; do [[ -s $ECOSYSTEM/$1/$file ]] || return; done
  else
    [[ -x $ECOSYSTEM/$1/manager && -s $ECOSYSTEM/$1/manifests.yaml ]]
  fi
}

version_of() {
  local packages=(jupyterhub jupyterhub-kubespawner)
  [[ $1 != airflow ]] || packages=(apache-airflow-core apache-airflow-providers-cncf-kubernetes)
  if is_python "$1"; then
    "$ECOSYSTEM/python/bin/python" -c 'import importlib.metadata as m, sys
print(", ".join(f"{name} {m.version(name)}" for name in sys.argv[1:]).join("()"))' "${packages[@]}"
  else
    cat "$ECOSYSTEM/$1/version" 2>/dev/null || echo "(no version file)"
  fi
}

# The lab's hosts do not see ECOSYSTEM. Hard links cost nothing, but cannot cross file systems.
share() {
  local copy=$LAB/ecosystem/$1
  [[ ! -e $copy ]] || return 0
  mkdir -p "$LAB/ecosystem"
  cp -alH "$ECOSYSTEM/$1" "$copy" 2>/dev/null || cp -aHT "$ECOSYSTEM/$1" "$copy"
}

build_stand_in() {
  in_lab tests/ecosystem/stand-in/lay-out.sh /lab/stand-in
  tests/lab/lab image lab.local/stand-in:1 tests/ecosystem/stand-in/Dockerfile "$LAB/stand-in"
}

# The manifests as they are, but that each Deployment runs the program from the node's disk.
install_controller() {
  say "installing $1"
  in_lab kubectl create --dry-run=client --validate=false --output json --filename "/lab/ecosystem/$1/manifests.yaml" |
    in_lab jq --arg program "/lab/ecosystem/$1/manager" --from-file tests/ecosystem/from-the-node.jq |
    quietly in_lab kubectl apply --server-side --force-conflicts --filename -
}

install_programs() {
  local program controllers=()
  for program; do
    if is_python "$program"; then share python; else share "$program"; fi
    is_python "$program" || [[ ${NODE_FILES[$program]:-} ]] || controllers+=("$program")
  done
  ((${#controllers[@]})) || return 0
  # Kueue goes last: it serves only the kinds that exist when it starts, and no pod can be made until it answers.
  for program in "${controllers[@]}"; do [[ $program == kueue ]] || install_controller "$program"; done
  await_controllers
  if [[ " $* " == *" kueue "* ]]; then
    install_controller kueue
    await_controllers
    await 120 in_lab kubectl create job probe --image none --dry-run=server
  fi
  if [[ " $* " == *" trainer "* ]]; then
    await 120 in_lab kubectl apply --server-side --filename /lab/ecosystem/trainer/runtimes.yaml
  fi
}

await_controllers() {
  quietly in_lab kubectl wait deployments --all --all-namespaces --for condition=Available --timeout 300s
}
