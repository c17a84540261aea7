#!/bin/sh
# Names a task's slices by UUID, after its whole GPUs. Slurm does that itself only with AutoDetect=nvml.

export PATH=/usr/bin
slices=$(/usr/local/bin/nvidia-smi -L | grep -o 'MIG-[^)]*') || exit 0
whole=$(find /run/gpu -name 'nvidia[0-2]' -readable | wc -l)
echo "export CUDA_VISIBLE_DEVICES=$({ seq 0 $((whole - 1)) && echo "$slices"; } | paste -sd ,)"
