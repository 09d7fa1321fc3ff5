"""The admin client, with a method for each call of the admin service."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from .. import _limits
from .._errors import Error, ErrorKind
from .._producer.event import serialize
from .._proto import admin_pb2 as pb
from .._proto.producer_pb2 import CancelTimerRequest
from .._transport.servers import Servers
from ..admin import (
    Assignment,
    DeadLetter,
    Key,
    Queue,
    Schedule,
    Source,
    StoredEvent,
    StoredTimer,
    Tenant,
    Worker,
)
from .rpc import AdminRpc, convert


class Admin:
    """Inspects and manages queues. `Client.admin` makes one, and threads may share it.

        admin = keylane.Client().admin()
        for key in admin.keys("orders", status="held"):
            print(key.key, key.last_failure)

    Lists are fetched page by page as they are read, so they are not a consistent snapshot.
    """

    def __init__(self, servers: Servers) -> None:
        self._rpc = AdminRpc(servers)

    def create_queue(self, queue: str, settings: Mapping[str, str | int] | None = None) -> Queue:
        """Makes a queue, with the settings that differ from the defaults."""
        request = pb.CreateQueueRequest(queue=queue, settings=_as_text(settings or {}))
        return convert(self._rpc.call_once(request).queue, Queue)

    def update_queue(self, queue: str, settings: Mapping[str, str | int]) -> Queue:
        """Changes settings. The value "default" resets one."""
        request = pb.UpdateQueueRequest(queue=queue, settings=_as_text(settings))
        return convert(self._rpc.call(request).queue, Queue)

    def queue(self, queue: str) -> Queue:
        """Returns a queue's settings and statistics."""
        return convert(self._rpc.call(pb.GetQueueRequest(queue=queue)).queue, Queue)

    def queues(self) -> Iterator[Queue]:
        """Lists all queues, sorted by name."""
        return self._rpc.pages(pb.ListQueuesRequest(), "queues", Queue)

    def delete_queue(self, queue: str) -> None:
        """Destroys a queue and all that is in it."""
        self._rpc.call_once(pb.DeleteQueueRequest(queue=queue))

    def pause_queue(self, queue: str) -> None:
        """Stops deliveries. Pushes and acks go on."""
        self._rpc.call(pb.PauseQueueRequest(queue=queue))

    def resume_queue(self, queue: str) -> None:
        """Undoes `pause_queue`, and ends a throttle of the whole queue."""
        self._rpc.call(pb.ResumeQueueRequest(queue=queue))

    def purge_queue(self, queue: str) -> int:
        """Destroys every unfinished event and timer, and returns how many events there were."""
        return int(self._rpc.call_once(pb.PurgeQueueRequest(queue=queue)).purged)

    def peek(self, queue: str, key: str | None = None) -> Iterator[StoredEvent]:
        """Reads unfinished events, of one key or of all, without leasing them."""
        return self._rpc.pages(pb.PeekRequest(queue=queue, key=key), "events", StoredEvent)

    def key(self, queue: str, key: str) -> Key:
        """Returns a key's status, which says what it is waiting for."""
        return convert(self._rpc.call(pb.GetKeyRequest(queue=queue, key=key)).key, Key)

    def keys(self, queue: str, status: str | None = None) -> Iterator[Key]:
        """Lists the keys with unfinished events, state or a ban, in no particular order."""
        request = pb.ListKeysRequest(queue=queue, status=_enum(pb.KeyStatus, "KEY_STATUS_", status))
        return self._rpc.pages(request, "keys", Key)

    def top_keys(
        self, queue: str, order: Literal["depth", "age"], count: int = 10, status: str | None = None
    ) -> list[Key]:
        """Returns the keys with the most events, or with the oldest."""
        _limits.check_range("count", count, 1, _limits.PAGE_SIZE, ErrorKind.INVALID)
        request = pb.ListKeysRequest(
            queue=queue,
            status=_enum(pb.KeyStatus, "KEY_STATUS_", status),
            order=_enum(pb.KeyOrder, "KEY_ORDER_", order),
            page_size=count,
        )
        return [convert(key, Key) for key in self._rpc.call(request).keys]

    def resume_key(self, queue: str, key: str) -> bool:
        """Retries a key now if it is held or backing off. Returns whether it was."""
        return bool(self._rpc.call_once(pb.ResumeKeyRequest(queue=queue, key=key)).resumed)

    def resume_all_keys(self, queue: str) -> int:
        """Resumes every held key, and returns how many there were."""
        return int(self._rpc.call_once(pb.ResumeKeyRequest(queue=queue, all=True)).resumed)

    def skip_key(self, queue: str, key: str) -> int | None:
        """Sends a key's first event to the dead letters, and returns its id if it had one."""
        return int(self._rpc.call_once(pb.SkipKeyRequest(queue=queue, key=key)).id) or None

    def skip_event(self, queue: str, key: str, id: int) -> bool:
        """Sends a key's first event to the dead letters only if it has this id.

        Returns whether it did. Unlike `skip_key`, it does no harm when it is called twice.
        """
        return bool(self._rpc.call_once(pb.SkipKeyRequest(queue=queue, key=key, id=id)).id)

    def replace_event(self, queue: str, key: str, id: int, payload: bytes) -> None:
        """Replaces the payload of a key's first event, which must have this id. The key resumes.

        The event keeps its id, its place, its type and its headers. The call fails while the key is
        in a handler.
        """
        self._rpc.call(pb.ReplaceEventRequest(queue=queue, key=key, id=id, payload=payload))

    def purge_key(self, queue: str, key: str) -> int:
        """Destroys a key's unfinished events and timers, and returns how many events there were."""
        return int(self._rpc.call_once(pb.PurgeKeyRequest(queue=queue, key=key)).purged)

    def ban_key(self, queue: str, key: str, duration: float | None = None) -> None:
        """Refuses a key's pushes, for `duration` seconds or until it is unbanned."""
        request = pb.BanKeyRequest(queue=queue, key=key)
        if duration is not None:
            _limits.check_delay("the duration", duration)
            request.duration.FromNanoseconds(int(duration * 1e9))
        self._rpc.call(request)

    def unban_key(self, queue: str, key: str) -> None:
        """Undoes `ban_key`."""
        self._rpc.call(pb.UnbanKeyRequest(queue=queue, key=key))

    def move_key(self, queue: str, key: str, worker: str) -> None:
        """Assigns a key to a worker. Its current lease, if it has one, finishes first."""
        self._rpc.call(pb.MoveKeyRequest(queue=queue, key=key, worker=worker))

    def clear_key_state(self, queue: str, key: str) -> None:
        """Clears a key's state, ending its lease if it has one."""
        self._rpc.call_once(pb.ClearKeyStateRequest(queue=queue, key=key))

    def tenant(self, queue: str, tenant: str) -> Tenant:
        """Returns a tenant's backlog and settings. An unknown tenant has the queue's defaults."""
        request = pb.GetTenantRequest(queue=queue, tenant=tenant)
        return convert(self._rpc.call(request).tenant, Tenant)

    def tenants(self, queue: str, *, tracked_only: bool = False) -> Iterator[Tenant]:
        """Lists the tenants with unfinished events, recent deliveries or settings of their own.

        `tracked_only` lists only those that `Queue.tenants` counts, and skips other plain keys.
        """
        request = pb.ListTenantsRequest(queue=queue, tracked_only=tracked_only)
        return self._rpc.pages(request, "tenants", Tenant)

    def top_tenants(
        self,
        queue: str,
        order: Literal["backlog", "age", "rate"],
        count: int = 10,
        *,
        tracked_only: bool = False,
    ) -> list[Tenant]:
        """Returns the tenants with the most events, the oldest, or the highest delivery rate."""
        _limits.check_range("count", count, 1, _limits.PAGE_SIZE, ErrorKind.INVALID)
        request = pb.ListTenantsRequest(
            queue=queue,
            order=_enum(pb.TenantOrder, "TENANT_ORDER_", order),
            tracked_only=tracked_only,
            page_size=count,
        )
        return [convert(tenant, Tenant) for tenant in self._rpc.call(request).tenants]

    def update_tenant(self, queue: str, tenant: str, settings: Mapping[str, str | int]) -> Tenant:
        """Sets its `weight`, `rate`, `concurrency` or `max_pending`. "default" resets one."""
        request = pb.UpdateTenantRequest(queue=queue, tenant=tenant, settings=_as_text(settings))
        return convert(self._rpc.call(request).tenant, Tenant)

    def pause_tenant(self, queue: str, tenant: str) -> None:
        """Stops a tenant's deliveries. Its pushes and acks go on."""
        self._rpc.call(pb.PauseTenantRequest(queue=queue, tenant=tenant))

    def resume_tenant(self, queue: str, tenant: str) -> None:
        """Undoes `pause_tenant`, and ends the tenant's throttle."""
        self._rpc.call(pb.ResumeTenantRequest(queue=queue, tenant=tenant))

    def timers(self, queue: str, key: str | None = None) -> Iterator[StoredTimer]:
        """Lists the timers that have not fired, of one key or of all keys."""
        return self._rpc.pages(pb.ListTimersRequest(queue=queue, key=key), "timers", StoredTimer)

    def cancel_timer(self, queue: str, key: str, name: str) -> bool:
        """Cancels a key's timer. Returns false if there is none, or a worker was sent its event."""
        _limits.check_timer_name(name)
        return self._rpc.cancel_timer(CancelTimerRequest(queue=queue, key=key, name=name))

    def create_schedule(
        self,
        queue: str,
        name: str,
        cron: str,
        key: str,
        value: Any = b"",
        *,
        type: str = "",
        time_zone: str = "UTC",
    ) -> Schedule:
        """Pushes an event to `key` at each occurrence of `cron`. Repeating the call is harmless.

        `value` becomes the payload, as it does with a producer's default serializer.
        """
        schedule = pb.Schedule(
            name=name, cron=cron, time_zone=time_zone, key=key, payload=serialize(value), type=type
        )
        request = pb.CreateScheduleRequest(queue=queue, schedule=schedule)
        return convert(self._rpc.call(request).schedule, Schedule)

    def schedules(self, queue: str) -> Iterator[Schedule]:
        """Lists the queue's schedules."""
        return self._rpc.pages(pb.ListSchedulesRequest(queue=queue), "schedules", Schedule)

    def schedule(self, queue: str, name: str) -> Schedule | None:
        """Returns the schedule with this name, if there is one."""
        request = pb.ListSchedulesRequest(queue=queue, name=name)
        # An empty name would list them all.
        return next(self._rpc.pages(request, "schedules", Schedule), None) if name else None

    def delete_schedule(self, queue: str, name: str) -> bool:
        """Deletes a schedule, and returns whether there was one."""
        return bool(self._rpc.call_once(pb.DeleteScheduleRequest(queue=queue, name=name)).deleted)

    def assignments(self, queue: str, *, worker: str = "", key: str = "") -> Iterator[Assignment]:
        """Lists which worker each key belongs to. `worker` and `key` filter the list."""
        request = pb.ListAssignmentsRequest(queue=queue, worker=worker, key=key)
        return self._rpc.pages(request, "assignments", Assignment)

    def workers(self, queue: str) -> Iterator[Worker]:
        """Lists the queue's workers."""
        return self._rpc.pages(pb.ListWorkersRequest(queue=queue), "workers", Worker)

    def drain_worker(self, queue: str, worker: str) -> None:
        """Asks every worker of this name to finish what it has started, and to leave."""
        self._rpc.call_once(pb.DrainWorkerRequest(queue=queue, worker=worker))

    def evict_worker(self, queue: str, worker: str) -> None:
        """Disconnects every worker of this name, and ends its leases now."""
        self._rpc.call_once(pb.EvictWorkerRequest(queue=queue, worker=worker))

    def dead_letters(self, queue: str, key: str | None = None) -> Iterator[DeadLetter]:
        """Lists the dead letters of one key or of all keys, sorted by id."""
        request = pb.ListDeadLettersRequest(queue=queue, key=key)
        return self._rpc.pages(request, "dead_letters", DeadLetter)

    def dead_letter(self, queue: str, id: int) -> tuple[DeadLetter, StoredEvent]:
        """Returns one dead letter, with its event."""
        response = self._rpc.call(pb.GetDeadLetterRequest(queue=queue, id=id))
        return convert(response.dead_letter, DeadLetter), convert(response.event, StoredEvent)

    def redrive_dead_letters(
        self, queue: str, *, id: int | None = None, key: str | None = None, all: bool = False
    ) -> int:
        """Appends dead letters to their lanes again: one, a key's, or all. Returns how many."""
        request = pb.RedriveDeadLettersRequest(queue=queue, selection=_select(id, key, all))
        return int(self._rpc.call_once(request).redriven)

    def purge_dead_letters(
        self, queue: str, *, id: int | None = None, key: str | None = None, all: bool = False
    ) -> int:
        """Destroys dead letters: one, a key's, or all. Returns how many."""
        request = pb.PurgeDeadLettersRequest(queue=queue, selection=_select(id, key, all))
        return int(self._rpc.call_once(request).purged)

    def sources(self, queue: str, prefix: str = "") -> Iterator[Source]:
        """Lists each shard's highest offset for the sources whose names begin with `prefix`."""
        request = pb.ListSourcesRequest(queue=queue, prefix=prefix)
        return self._rpc.pages(request, "sources", Source)


def _as_text(settings: Mapping[str, str | int]) -> dict[str, str]:
    return {name: str(value) for name, value in settings.items()}


def _enum(enum: Any, prefix: str, word: str | None) -> str | None:
    words = [name.removeprefix(prefix).lower() for name in enum.keys()[1:]]
    if word is not None and word not in words:
        raise Error(ErrorKind.INVALID, f"{word!r} is not one of {', '.join(words)}")
    return word and prefix + word.upper()


def _select(id: int | None, key: str | None, all: bool) -> pb.DeadLetterSelection:
    if (id is not None) + (key is not None) + bool(all) != 1:
        raise Error(ErrorKind.INVALID, "choose dead letters by exactly one of id, key and all")
    return pb.DeadLetterSelection(id=id, key=key, all=all or None)
