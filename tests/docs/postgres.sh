# Sourced by a page that needs PostgreSQL. It starts a server that ends with the page's script, and sets DATABASE_URL.
pg_dir=$(mktemp -d)
pg() {
  local as=()
  # PostgreSQL refuses to run as root.
  [ "$EUID" != 0 ] || as=(setpriv --reuid 65534 --regid 65534 --clear-groups)
  (cd "$pg_dir" && "${as[@]}" "$(pg_config --bindir)/$1" "${@:2}")
}
[ "$EUID" != 0 ] || chown 65534 "$pg_dir"
trap 'pg pg_ctl stop -D data -m immediate >/dev/null; rm -rf "$pg_dir"' EXIT
unset "${!PG@}"
pg initdb --no-sync --auth=trust --username=admin --no-locale -E UTF8 data
pg pg_ctl start -D data -l log -o "-h '' -k $pg_dir"
psql -h "$pg_dir" -U admin postgres -c 'CREATE USER shop' -c 'CREATE DATABASE shop OWNER shop'
export DATABASE_URL="postgres://shop@/shop?host=$pg_dir"
