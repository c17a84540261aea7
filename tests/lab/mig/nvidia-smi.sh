#!/bin/sh
# Stands in for `nvidia-smi -L` while a GPU is sliced. Like the real one, it lists only what the caller can open.

gpu=0
for information in /proc/driver/nvidia/gpus/*/information; do
  minor=$(awk '/^Device Minor/ { print $NF }' "$information")
  [ -r "/run/gpu/nvidia$minor" ] || continue
  echo "GPU $gpu: NVIDIA A100-SXM4-40GB (UUID: $(grep -o 'GPU-.*' "$information"))"
  gpu=$((gpu + 1)) slice=0
  for cap in /run/gpu/nvidia-caps/nvidia-cap"$minor"?; do
    [ -r "$cap" ] || continue
    echo "  MIG 1g.5gb      Device  $slice: (UUID: $(cat "$cap.uuid"))"
    slice=$((slice + 1))
  done
done
