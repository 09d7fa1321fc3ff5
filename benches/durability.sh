#!/bin/bash
# Two checks of the real binary that need tools from outside: strace, and libfaketime.
#
#   benches/durability.sh [path/to/keylane]
set -euo pipefail
keylane=$(realpath "${1:-target/dist/keylane}")
work=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill -9 "$server"; rm -rf "$work"' EXIT
cd "$work"

fail() { echo "FAILED: $*" >&2; exit 1; }

# Starts a server, with the arguments as its environment.
serve() {
    rm -rf data out
    env "$@" "$keylane" serve --data data --listen 127.0.0.1:0 --http off >out 2>log &
    server=$!
    until grep -qs listening out; do kill -0 "$server"; sleep 0.1; done
    KEYLANE_SERVER=$(awk '{ print $5 }' out)
    export KEYLANE_SERVER
}

stop() { kill "$server"; wait "$server"; server=; }

echo "== a push is confirmed after its fdatasync"
serve
"$keylane" queue create q >/dev/null
# Each sync is held for 200 ms, so an answer that did not wait for it could not come later by chance.
strace -f -yy -s 4096 -o trace -p "$server" -e trace=pwritev,pwritev2,fdatasync,write,writev,sendto \
    -e inject=fdatasync:delay_enter=200000 2>attached &
tracer=$!
until grep -qs attached attached; do sleep 0.1; done
"$keylane" push q --key ada --data needle >/dev/null
kill "$tracer"
wait "$tracer" || true
stop
# After the payload's write, nothing may go to a client until that thread's next sync has returned.
awk '/pwritev.*log-0.*needle/ { writer = $1 }
     !writer { next }
     $1 == writer && /fdatasync/ && / = 0/ { synced = 1 }
     $1 == writer && /needle|fdatasync/ || /TCP/ { print substr($0, 1, 110) }
     /TCP/ { answered = 1; exit }
     END { exit !(synced && answered) }' trace || fail "the answer did not wait for the sync"

echo "== a lease lasts its time when the wall clock jumps"
library=$(find /usr/lib /usr/local/lib -name libfaketimeMT.so.1 | head -1)
[ -n "$library" ] || fail "install libfaketime"
for jump in +1h -1h; do
    echo +0 >clock
    serve LD_PRELOAD="$library" FAKETIME_TIMESTAMP_FILE=clock FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1
    "$keylane" queue create q --set lease_timeout=5s >/dev/null
    "$keylane" push q --key ada --data 1 >/dev/null
    is_leased() { "$keylane" key show q ada --json | grep -q '"status": "leased"'; }
    "$keylane" work q -- sleep 60 2>/dev/null &
    worker=$!
    until is_leased; do sleep 0.05; done
    # A stopped worker renews nothing, and keeps its connection for longer than the lease.
    kill -STOP "$worker"
    began=$(date +%s%3N)
    echo "$jump" >clock
    while is_leased; do sleep 0.05; done
    lasted=$(($(date +%s%3N) - began))
    kill -9 "$worker"
    wait "$worker" 2>/dev/null || true
    stop
    echo "clock $jump: a lease of 5000 ms ended after $lasted ms; the log ends at $(tail -1 log | cut -c12-19), at $(date -u +%T)"
    ((lasted > 4000 && lasted < 6000)) || fail "the lease ended early or late"
done
echo passed
