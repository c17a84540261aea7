#!/bin/sh
# Runs the user's command, behind commands.prefix.

# shellcheck source=SCRIPTDIR/prelude.sh
. /minicluster/files/prelude.sh

# Under Flux, instance.sh does the retries.
if [ "$retries" ] && [ "$role" != flux ]; then start=retried; else start='exec'; fi
eval "$start $prefix \"\$shell\" -c \"\$command\""
