#!/bin/sh
# Stands ahead of sacctmgr on the lab's PATH, so that the benchmark can count the injector's calls.
[ "$USER" != k8sadmin ] || echo "$*" >>/tmp/sacctmgr-calls
exec /usr/bin/sacctmgr "$@"
