#!/bin/sh
# Answers one HTTP request, with what satisfies a probe and also KubeRay's question about a job.

# A header has more than the line's end.
while read -r line && [ ${#line} -gt 1 ]; do :; done
job='"status": "RUNNING"'
[ ! -e /tmp/end ] || job='"status": "SUCCEEDED"'
printf 'HTTP/1.0 200 OK\r\n\r\n{"message": "success", %s}\n' "$job"
