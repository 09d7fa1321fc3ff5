"""Behind real proxies that end streams, nothing is lost or repeated and no attempt is used."""

import contextlib
import os
import shutil
import socket
import subprocess

import pytest
from support import by_key, eventually, reserve_address, wait_until_empty

import keylane

# Every limit is at its default, which is 1 MiB for a stream's requests.
NGINX = """
daemon off;
master_process off;
pid {folder}/pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{
        listen {address} http2;
        location / {{ grpc_pass grpc://{target}; }}
    }}
}}
"""
# It ends a stream that is silent for less than the time between two renewals.
HAPROXY = """
defaults
    mode http
    timeout connect 10s
    timeout client 500ms
    timeout server 500ms
listen keylane
    bind {address} proto h2
    log stderr format raw daemon
    option httplog
    server keylane {target} proto h2
"""


@contextlib.contextmanager
def proxy(program, folder, target):
    """Yields its address, and a function that reads its log."""
    binary = shutil.which(program, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if binary is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    address, config, log = reserve_address(), folder / "config", folder / "log"
    template, flags = (NGINX, ["-e", "stderr", "-c"]) if program == "nginx" else (HAPROXY, ["-f"])
    config.write_text(template.format(folder=folder, address=address, target=target))

    def is_listening():
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(address.split(":")[1]))) == 0

    with log.open("w") as out, subprocess.Popen([binary, *flags, config], stderr=out) as process:
        try:
            eventually(program, is_listening)
            yield address, log.read_text
        finally:
            process.kill()


@pytest.mark.parametrize("shards", [1, 2])
def test_a_producer_goes_on_when_nginx_ends_its_streams(keylane_server, admin, tmp_path, shards):
    admin.create_queue("q", {"shards": shards})
    events = [(f"k{n % 7}", b"%*d" % (900_000 if n % 700 == 350 else 2000, n)) for n in range(3000)]
    with proxy("nginx", tmp_path, keylane_server.address) as (address, log):
        with keylane.Client(address).producer("q") as producer:
            for key, payload in events:
                producer.send(key, payload)
        assert log().count("too large") >= 3
    assert by_key([(event.key, event.payload) for event in admin.peek("q")]) == by_key(events)


def test_an_event_that_nginx_can_never_pass_fails_with_the_remedy(keylane_server, admin, tmp_path):
    with (
        proxy("nginx", tmp_path, keylane_server.address) as (address, _),
        keylane.Client(address).producer("q") as producer,
    ):
        large, small = producer.send("large", bytes(1 << 20)), producer.send("small", 1)
        with pytest.raises(keylane.Error, match="client_max_body_size"):
            large.result()
    assert [event.id for event in admin.peek("q")] == [small.result().id]


@pytest.mark.parametrize("shards", [1, 2])
def test_a_worker_goes_on_when_nginx_ends_its_streams(client, admin, workers, tmp_path, shards):
    admin.create_queue("q", {"shards": shards, "handover_grace": "20s"})
    events, calls = [(f"k{n % 200}", n) for n in range(600)], []
    with client.producer("q") as producer:
        for key, n in events:
            producer.send(key, n)

    def handle(event):
        calls.append(event)
        event.set_state(b"%16000d" % (int(event.state or 0) + 1))

    with proxy("nginx", tmp_path, workers.address) as (workers.address, log):
        with workers.running(handle):
            wait_until_empty(client)
        assert log().count("too large") >= 2
    assert by_key([(event.key, event.json()) for event in calls]) == by_key(events)
    assert {event.attempt for event in calls} == {1}
    assert {int(admin.key("q", f"k{n}").state) for n in range(200)} == {3}


def test_both_go_on_when_haproxy_ends_their_streams(client, admin, workers, tmp_path):
    admin.create_queue("q", {"handover_grace": "20s"})
    calls = []

    def handle(event):
        ended = log().count("WorkerService/Work")
        eventually("a stream to end", lambda: log().count("WorkerService/Work") > ended)
        calls.append((event.json(), event.attempt, event.is_lost))

    with (
        proxy("haproxy", tmp_path, workers.address) as (workers.address, log),
        keylane.Client(workers.address).producer("q") as producer,
        workers.running(handle),
    ):
        for n in range(3):
            producer.send("k", n).result()
            eventually("its stream to end", lambda n=n: log().count("PushStream") > n)
        wait_until_empty(client)
    assert calls == [(n, 1, False) for n in range(3)]
