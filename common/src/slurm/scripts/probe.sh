# shellcheck shell=sh
# A step that tells how the node names the job's GPUs.

echo "CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-}"
if command -v nvidia-smi >/dev/null; then
  timeout 10 nvidia-smi -L
fi
exit 0
