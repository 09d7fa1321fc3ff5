// The JSON form of the messages in `proto/keylane/v1/`, as far as the page uses them. A reply leaves out zeros and empty
// values, and writes 64-bit integers, durations, times and bytes as strings.

declare namespace Api {
  type Strings<Name extends string> = Partial<Record<Name, string>>;
  type Numbers<Name extends string> = Partial<Record<Name, number>>;
  type Settings = Record<string, string>;

  interface Queue
    extends
      Strings<"pending" | "bytes" | "dead" | "keys" | "readyKeys" | "leasedKeys" | "heldKeys" | "oldestAge">,
      Strings<"timers" | "schedules" | "tenants" | "outbox">,
      Numbers<"workers" | "unavailableShards"> {
    name: string;
    settings?: Settings;
    paused?: boolean;
    counters?: Strings<"pushed" | "acked">;
    growth?: Numbers<"fromShards" | "toShards" | "percent"> & Strings<"waitsFor"> & { moving?: boolean };
    targets?: Strings<"queue" | "events" | "bytes" | "oldestAge" | "lastError">[];
  }

  interface Key
    extends
      Strings<"key" | "pending" | "bytes" | "firstId" | "age" | "lastFailure" | "worker" | "wait">,
      Strings<"banLeft" | "state" | "tenant" | "limit">,
      Numbers<"failures" | "priority"> {
    status: string;
    banned?: boolean;
    lease?: Strings<"age">;
  }

  interface StoredEvent extends Strings<"key" | "payload" | "type" | "pushTime" | "dedupId">, Numbers<"attempt"> {
    id: string;
    headers?: Record<string, string>;
  }

  interface Tenant extends Strings<"pending" | "keys" | "leasedKeys" | "oldestAge" | "limit">, Numbers<"deliveryRate"> {
    name: string;
    settings: Settings;
    overridden?: string[];
    paused?: boolean;
  }

  interface Worker
    extends
      Strings<"name" | "assignedKeys" | "acked" | "age">,
      Numbers<"concurrency" | "inbox" | "inboxCapacity" | "leasedKeys" | "pace"> {
    status: string;
  }

  interface Member extends Strings<"address" | "lag" | "silence">, Numbers<"version"> {
    id: string;
    role: string;
    inSync?: boolean;
  }

  interface Shard extends Strings<"leader" | "lag">, Partial<Record<"voters" | "learners" | "planned", string[]>> {
    number: number;
    settled?: boolean;
    queues?: number;
  }

  type DeadLetter = { id: string } & Strings<"key" | "reason" | "deadTime"> & Numbers<"attempts" | "bytes">;
  type Timer = { id: string } & Strings<"key" | "name" | "dueTime"> & Numbers<"bytes">;
  type Schedule = { name: string } & Strings<"cron" | "timeZone" | "key" | "payload" | "type" | "nextTime">;
  type HistoryEntry = { time: string; kind: string } & Strings<"key" | "worker" | "detail" | "actor">;
  type Minute = { time: string } & Strings<"pushed" | "acked" | "pending" | "oldestAge">;
  type Page<Name extends string, Item> = Partial<Record<Name, Item[]>> & Strings<"nextPageToken">;

  /** The reply of each RPC that only reads. */
  interface Reads {
    GetCluster: { members?: Member[] } & Strings<"id" | "term" | "problem"> & Numbers<"version">;
    GetDeadLetter: { event: StoredEvent };
    GetKey: { key: Key };
    GetQueue: { queue: Queue };
    GetTenant: { tenant: Tenant };
    ListDeadLetters: Page<"deadLetters", DeadLetter>;
    ListHistory: Page<"entries", HistoryEntry>;
    ListKeys: Page<"keys", Key>;
    ListMinutes: Page<"minutes", Minute>;
    ListQueues: Page<"queues", Queue>;
    ListSchedules: Page<"schedules", Schedule>;
    ListShards: { shards?: Shard[]; drained?: string[] };
    ListTenants: Page<"tenants", Tenant>;
    ListTimers: Page<"timers", Timer>;
    ListWorkers: Page<"workers", Worker>;
    LocateQueue: { leaders?: string[] };
    Peek: Page<"events", StoredEvent>;
  }

  /** The reply of an RPC that changes something. */
  type Outcome = Strings<"id" | "purged" | "redriven" | "resumed">;

  /** The reply of `/page/session`. `admin` has the patterns of the queues that the visitor may change. */
  interface Session {
    readOnlyPort: boolean;
    name: string | null;
    admin: string[];
  }
}

/** What an element can hold. A string becomes text, and nothing is made of `false`, `null` or `undefined`. */
type Content = Node | string | false | null | undefined | Content[];

/** What is shown. It is kept in the address's fragment, so that every view can be bookmarked. */
type Place = Api.Strings<"queue" | "tab" | "key" | "tenant" | "name" | "status" | "sort" | "hours" | "page">;

/** A queue's figures at one time, in milliseconds. The rates are per second, and the age is in seconds. */
type Point = Record<"time" | "pushed" | "acked" | "pending" | "age", number>;
