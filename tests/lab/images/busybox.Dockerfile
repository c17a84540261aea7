FROM scratch
COPY busybox /
ENV PATH=/bin
CMD ["sh"]
