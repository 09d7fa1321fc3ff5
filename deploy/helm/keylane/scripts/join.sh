#!/bin/sh
# Adds each node in $NODES that is not a member of the cluster, and then spreads the shards over them.
set -eu

# Prints the members. The Service leads only to nodes that are ready, so this waits until the cluster has formed.
members() {
    until keylane cluster status; do sleep 1; done
}

added=false
for node in $(echo "$NODES" | tr , ' '); do
    until members | grep -qE "^$node +[0-9a-f]+ +(leader|voter) "; do
        if ! members | grep -q "^$node "; then
            keylane cluster add "$node" || true
        fi
        added=true
        sleep 1
    done
done
if $added; then
    until keylane cluster rebalance --yes; do sleep 1; done
fi
keylane cluster status
