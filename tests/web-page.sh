#!/bin/sh
# Draws each view of the web page in headless Chromium, and checks that keys stay text.
#
#   tests/web-page.sh target/debug/keylane
set -eu
keylane=$1
work=$(mktemp -d)
"$keylane" serve --data "$work/data" --listen 127.0.0.1:0 --log-level warn > "$work/out" &
server=$!
trap 'kill $server; wait $server; rm -rf "$work"' EXIT
until grep -q listening "$work/out"; do kill -0 $server; sleep 0.1; done
KEYLANE_SERVER=$(sed 's/.*listening on \([^ ]*\).*/\1/' "$work/out")
export KEYLANE_SERVER
http=$(sed 's/.*http on \(.*\))/\1/' "$work/out")

"$keylane" push orders --key '<img src=x>' --data hello
"$keylane" key ban orders '<img src=x>'

# The view at a fragment must hold each of the texts after it, and no image.
check() {
    "${CHROMIUM:-chromium}" --headless --no-sandbox --user-data-dir="$work/browser" --no-proxy-server \
        --disable-background-networking --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.0.0.1' \
        --virtual-time-budget=1500 --dump-dom "http://$http/#$1" > "$work/page" 2> /dev/null
    shift
    for text; do
        grep -qF "$text" "$work/page" || { echo "the page lacks: $text"; cat "$work/page"; exit 1; }
    done
    if grep -q '<img' "$work/page"; then echo "a key became markup"; exit 1; fi
}
check '' 'href="#queue=orders"'
check 'queue=orders' 'Deepest keys' '&lt;img src=x&gt;' 'ban-key' 'lease_timeout'
check 'queue=orders&key=%3Cimg+src%3Dx%3E' '&lt;img src=x&gt;' 'no worker that may take it' 'it is banned'
check 'queue=gone' 'there is no queue'
echo "the web page is as expected"
