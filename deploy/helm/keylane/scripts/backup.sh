#!/bin/sh
# Writes a backup to /backups, and keeps the newest $KEEP there.
set -eu
cd /backups

prune() {
    find . -maxdepth 1 -name 'keylane-????????T??????Z.klb' | sort -r | tail -n "+$((KEEP + 1))" | xargs -r rm -v
}

# A killed job leaves a partial file. No job runs for longer than the timeout, so these are not in use.
find . -maxdepth 1 -name '.keylane-backup-*' -mmin "+$((TIMEOUT_SECONDS / 60 + 1))" -delete
# If $KEEP was lowered because the volume is full, this makes room.
prune
until keylane health; do sleep 1; done
keylane backup "keylane-$(date -u +%Y%m%dT%H%M%SZ).klb"
prune
