#!/bin/sh
# Stands in for a command of Slurm's.
printf '%s\0' "$@" >"$0.arguments"
