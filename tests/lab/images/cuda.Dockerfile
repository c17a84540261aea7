FROM lab.local/busybox:1
# As in NVIDIA's images.
ENV NVIDIA_VISIBLE_DEVICES=all
