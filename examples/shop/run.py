#!/usr/bin/env python3
"""Builds the shop, and runs it until Ctrl-C. README.md explains what you see."""

import argparse
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

from shop import HERE, PATH, Shop, ShopError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
KEYLANE = os.environ.get("KEYLANE_BINARY", "keylane")
NEEDED = {
    KEYLANE: "run `cargo install --path .` in the checkout, or set KEYLANE_BINARY to its path",
    "initdb": "install PostgreSQL, and put its programs on the PATH",
    "psql": "install PostgreSQL's client",
    "go": "install Go 1.26 or later",
    "npm": "install Node.js 20 or later",
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def stop(*_: object) -> None:
    # A second Ctrl-C must not interrupt the clean-up.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    sys.exit()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if missing := [name for name in NEEDED if not shutil.which(name, path=PATH)]:
        sys.exit("\n".join(f"{name} is missing: {NEEDED[name]}" for name in missing))
    for number in STOP_SIGNALS:
        signal.signal(number, stop)

    print("Building the shop. The first time, this downloads its libraries.", flush=True)
    if subprocess.run([HERE / "build"]).returncode:
        sys.exit("The build has failed, for the reason above.")

    address = f"127.0.0.1:{free_port()}"
    with Shop(KEYLANE, [address], free_port()) as shop:
        print("Starting it. Ctrl-C stops it. To look inside, use another terminal:")
        print(f"  {KEYLANE} queue list --server {address}")
        print(f"  psql '{shop.database_url}'", flush=True)
        try:
            shop.start_all()
            while True:
                shop.check_running()
                time.sleep(0.5)
        except ShopError as error:
            sys.exit(f"The shop stops, because {error}")


if __name__ == "__main__":
    main()
