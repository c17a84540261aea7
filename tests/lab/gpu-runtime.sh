#!/bin/sh
# Stands in for NVIDIA's container runtime: it gives a container the fake GPUs that NVIDIA_VISIBLE_DEVICES names, and
# calls runc. Under the name gpu-operator it acts as the GPU Operator's runtime class does from 25.10: only
# runtime.nvidia.com/gpu=NAME resolves, and the container finds the variable set to void.
set -eu

bundle='' log='' before=''
for argument; do
  case $before in --bundle) bundle=$argument ;; --log) log=$argument ;; esac
  before=$argument
done
config=$bundle/config.json
[ -n "$bundle" ] || exec runc "$@"
# The image's value comes first, and the last one counts.
names=$(grep -o '"NVIDIA_VISIBLE_DEVICES=[^"]*' "$config" | sed -n '$ { s/^[^=]*=//; s/,/ /g; p; }')
case $names in '' | void | none) exec runc "$@" ;; esac

# containerd reads the reason from runc's log.
refuse() {
  jq -cn --arg msg "$1" '{level: "error", $msg}' >>"$log"
  exit 1
}

minors=
for name in $names; do
  if [ "${0##*/}" = gpu-operator ]; then
    case $name in
    runtime.nvidia.com/gpu=*) name=${name#*=} ;;
    *) refuse "failed to inject CDI devices: unresolvable CDI devices management.nvidia.com/gpu=$name" ;;
    esac
  fi
  # An index counts the driver's GPUs by PCI address. A made-up UUID ends in its GPU's minor number.
  # A slice also has a file of its own, with the minor number 31 or 32.
  case $name in
  all) minors=0,1,2,3 ;;
  [0-3]) minors=${minors:+$minors,}$(sed -n 's/^Device Minor:[[:space:]]*//p' /proc/driver/nvidia/gpus/*/information | sed -n $((name + 1))p) ;;
  MIG-[12]-?3) minors=${minors:+$minors,}3,3$(echo "$name" | cut -d - -f 2) ;;
  GPU-*[0-3] | MIG-*[0-3]) minors=${minors:+$minors,}${name#"${name%?}"} ;;
  *) refuse "nvidia-container-cli: device error: $name: unknown device" ;;
  esac
done

jq --arg mode "${0##*/}" --argjson minors "[$minors]" --argjson major "$(stat --format %Hr /run/gpu/nvidia0)" '
  .linux.devices += [$minors | unique[] |
    {path: "/dev/nvidia\(if . > 3 then "-caps/nvidia-cap" else "" end)\(.)", type: "c", $major, minor: ., fileMode: 438}] |
  if $mode == "gpu-operator" then .process.env[] |= sub("^NVIDIA_VISIBLE_DEVICES=.*"; "NVIDIA_VISIBLE_DEVICES=void") else . end
' "$config" >"$config.new"
mv "$config.new" "$config"
exec runc "$@"
