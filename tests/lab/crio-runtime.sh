#!/bin/sh
# What CRI-O calls in the lab. It takes out what runc may be unable to do there, which containerd leaves out by itself:
# limits on huge pages, CAP_SYS_RESOURCE, and the negative OOM scores that need it. It then calls the node's runtime.
set -eu

bundle='' before=''
for argument; do
  [ "$before" != --bundle ] || bundle=$argument
  before=$argument
done
if [ -n "$bundle" ]; then
  jq 'del(.linux.resources.hugepageLimits, (.process.oomScoreAdj | select(. < 0))) |
    .process.capabilities[]? -= ["CAP_SYS_RESOURCE"]' "$bundle/config.json" >"$bundle/config.json.new"
  mv "$bundle/config.json.new" "$bundle/config.json"
fi
exec /lab/node1/runtime "$@"
