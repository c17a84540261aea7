#!/bin/sh
# What mpirun calls in place of ssh.
exec /minicluster/run/slurm-shim minicluster rsh "$@"
