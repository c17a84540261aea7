FROM lab.local/busybox:1
COPY root /
ENV PATH=/usr/bin:/bin
# As in NVIDIA's images.
ENV NVIDIA_VISIBLE_DEVICES=all
