"""Throttles, and the admin calls for tenants and schedules."""

import asyncio
from datetime import datetime, timezone

import pytest
from support import eventually, push, wait_until_empty

import keylane
from keylane import Failure


@pytest.mark.parametrize(
    ("scope", "sibling", "stranger"),
    [
        ("key", None, None),
        ("tenant", "tenant_throttled", None),
        ("queue", "queue_throttled", "queue_throttled"),
    ],
)
def test_a_postponement_holds_up_its_scope(client, admin, workers, scope, sibling, stranger):
    push(client, [("{a}first", 1)])

    def handle(event):
        if event.key == "{a}first":
            raise Failure.postpone(3600, scope=scope)

    def outcome(key):
        found = admin.key("q", key)
        return found.pending, found.limit

    with workers.running(handle):
        eventually("the release", lambda: (admin.key("q", "{a}first").wait or 0) > 3000)
        # A throttle holds the key with the others, and gives it no delay of its own.
        assert admin.key("q", "{a}first").limit == sibling
        push(client, [("{a}second", 1), ("{b}first", 1)])
        expected = [(1 if limit else 0, limit) for limit in (sibling, stranger)]
        eventually("the limits", lambda: [outcome("{a}second"), outcome("{b}first")] == expected)
    assert admin.key("q", "{a}first").failures == 0
    assert admin.queue("q").counters.throttles == (scope != "key")


def test_an_unknown_scope_is_refused():
    with pytest.raises(keylane.Error, match="must be one of"):
        Failure.postpone(1, scope="shard")


def test_tenants_are_listed_ranked_and_given_settings(client, admin):
    push(client, [("{a}1", 1), ("{a}2", 1), ("{a}2", 2), ("{b}1", 1), ("plain", 1)])
    tenant = admin.update_tenant("q", "a", {"weight": 3})
    assert (tenant.settings["weight"], tenant.overridden) == ("3", ["weight"])
    tenant = admin.tenant("q", "a")
    assert (tenant.pending, tenant.keys, tenant.limit, tenant.wait) == (3, 2, None, None)
    assert admin.update_tenant("q", "a", {"weight": "default"}).overridden == []
    assert sorted(it.name for it in admin.tenants("q")) == ["a", "b", "plain"]
    assert sorted(it.name for it in admin.tenants("q", tracked_only=True)) == ["a", "b"]
    assert [it.name for it in admin.top_tenants("q", "backlog", 1)] == ["a"]
    assert (admin.key("q", "{a}1").tenant, admin.queue("q").tenants) == ("a", 2)


def test_a_paused_tenant_waits_until_it_is_resumed(client, admin, workers):
    push(client, [("{a}k", 1), ("{b}k", 1)])
    admin.pause_tenant("q", "a")
    seen = []
    with workers.running(lambda event: seen.append(event.key)):
        eventually("the other tenant", lambda: admin.queue("q").pending == 1)
        [key] = admin.keys("q", "limited")
        assert (key.key, key.limit, admin.tenant("q", "a").paused) == (
            "{a}k",
            "tenant_paused",
            True,
        )
        admin.resume_tenant("q", "a")
        wait_until_empty(client)
    assert seen == ["{b}k", "{a}k"]


def test_schedules(keylane_server, admin):
    admin.create_queue("q")
    for _ in range(2):
        yearly = admin.create_schedule("q", "yearly", "0 0 1 6 *", "k", time_zone="Europe/Berlin")
    assert (yearly.time_zone, yearly.payload) == ("Europe/Berlin", b"")
    assert yearly.next_time > datetime.now(timezone.utc)
    admin.create_schedule("q", "tick", "* * * * * *", "clock", {"n": 1}, type="tick")
    event = eventually("an occurrence", lambda: next(admin.peek("q", "clock"), None))
    assert (event.payload, event.type) == (b'{"n":1}', "tick")
    assert admin.queue("q").schedules == 2
    assert [admin.schedule("q", name) for name in ("yearly", "other", "")] == [yearly, None, None]

    async def delete_twice():
        admin = keylane.aio.Client(keylane_server.address).admin()
        deleted = [await admin.delete_schedule("q", "tick") for _ in range(2)]
        return deleted, [schedule.name async for schedule in admin.schedules("q")]

    assert asyncio.run(delete_twice()) == ([True, False], ["yearly"])
