#!/bin/sh
# Restores $BACKUP, which is a file in /backups or `latest`, into the first node's volume.
set -eu
cd /backups

if [ "$BACKUP" = latest ]; then
    BACKUP=$(find . -maxdepth 1 -name 'keylane-????????T??????Z.klb' | sort | tail -n 1)
fi
if [ ! -f "$BACKUP" ]; then
    echo "restoreFrom names no backup. The volume has these files:" >&2
    ls >&2
    exit 1
fi
keylane restore --data /data/keylane -- "$BACKUP"
# Makes the restored directory the first member of a new cluster.
keylane cluster recover --data /data/keylane --yes
