// The three views: every queue, one queue, one key. The address's fragment says which is shown.

import { brief, card, duration, element, facts, note, plot, quoted, row, table, whole } from "./draw.js";

const REFRESH = 2000;
const SLOW_REFRESH = 10_000;
const MINUTE = 60_000;
/** For this long, plots show what the page has measured itself. Before that, the server's minutes. */
const LIVE = 5 * MINUTE;
const MOST_QUEUES = 500;

const link = (place, ...content) => element("a", { href: `#${new URLSearchParams(place)}` }, ...content);
const alarming = (count) => element("span", { class: count > 0 ? "bad" : undefined }, whole(count));
const keyLink = (queue, key) => (key === "" ? "(no key)" : link({ queue, key }, quoted(key)));

async function fetchView(name, parameters) {
  // Not a relative address: `fetch` refuses one on a page that was opened with a password in its own.
  const response = await fetch(new URL(`page/${name}?${new URLSearchParams(parameters)}`, location.origin + location.pathname));
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

const cache = new Map();

/** For views that cost the server more, or change slowly. */
async function fetchSeldom(name, parameters) {
  const [asked, kept] = [JSON.stringify(parameters), cache.get(name)];
  if (kept?.asked !== asked || Date.now() - kept.time > SLOW_REFRESH) {
    cache.set(name, { asked, view: await fetchView(name, parameters), time: Date.now() });
  }
  return cache.get(name).view;
}

const measured = new Map();

/** Adds a queue's present figures to what has been measured of it, and returns those points. */
function measure(now) {
  let { last, points } = measured.get(now.name) ?? { points: [] };
  if (last && now.time - last.time < REFRESH / 2) return points;
  if (last) {
    const rate = (field) => (Math.max(0, now[field] - last[field]) * 1000) / (now.time - last.time);
    const recent = now.time - last.time < MINUTE ? points.filter((point) => point.time > now.time - LIVE) : [];
    points = [...recent, { ...now, pushed: rate("pushed"), acked: rate("acked") }];
  }
  measured.set(now.name, { last: now, points });
  return points;
}

/** The server's minutes, with the idle ones that it leaves out, and then the live points. */
function timeline(minutes, live, now) {
  const known = new Map(minutes.map((minute) => [minute.time, minute]));
  const points = [];
  // The latest minute may not have been fetched yet, and must not pass for an idle one.
  const end = Math.min(live[0]?.time ?? now, Math.max(now - 2 * SLOW_REFRESH, minutes.at(-1)?.time + 1));
  for (let time = minutes[0]?.time; time < end; time += MINUTE) {
    points.push(known.get(time) ?? { time, pushed: 0, acked: 0, pending: 0, age: 0 });
  }
  return [...points, ...live];
}

async function queuesView() {
  const queues = await fetchView("queues", {});
  const shown = queues.slice(0, MOST_QUEUES).map((queue) => ({ ...queue, rates: measure(queue).at(-1) }));
  return [card("Queues", table(shown, [
    ["Queue", (q) => [link({ queue: q.name }, quoted(q.name)), q.paused ? " (paused)" : null, q.shardsDown ? " (incomplete)" : null]],
    ["Pushed/s", (q) => (q.rates ? brief(q.rates.pushed) : "…"), "number"],
    ["Acked/s", (q) => (q.rates ? brief(q.rates.acked) : "…"), "number"],
    ["Pending", (q) => whole(q.pending), "number"],
    ["Oldest", (q) => duration(q.age), "number"],
    ["Ready keys", (q) => whole(q.ready), "number"],
    ["Leased keys", (q) => whole(q.leased), "number"],
    ["Held keys", (q) => alarming(q.held), "number"],
    ["Dead letters", (q) => alarming(q.dead), "number"],
    ["Workers", (q) => whole(q.workers), "number"],
  ], "There are no queues yet. The first push creates one."),
  queues.length > shown.length ? note(`The first ${shown.length} of ${whole(queues.length)}.`) : null)];
}

async function queueView({ queue, hours = "1" }) {
  const [{ figures, settings, workers, history }, keys, minutes] = await Promise.all([
    fetchView("queue", { queue }),
    fetchSeldom("keys", { queue }),
    fetchSeldom("minutes", { queue, hours }).catch(() => []),
  ]);
  const points = timeline(minutes, measure(figures), figures.time);
  const span = (count, name) => (count === hours ? element("b", {}, name) : link({ queue, hours: count }, name));
  return [
    card(null, figures.paused ? element("p", { class: "sentence bad" }, "Deliveries are paused.") : null,
      figures.shardsDown ? element("p", { class: "sentence bad" }, `Shards without a leader, and left out here: ${figures.shardsDown}.`) : null, facts([
      ["Pending events", whole(figures.pending)],
      ["Ready keys", whole(figures.ready)],
      ["Leased keys", whole(figures.leased)],
      ["Held keys", alarming(figures.held)],
      ["Dead letters", alarming(figures.dead)],
      ["Workers", whole(figures.workers)],
    ])),
    element("div", { class: "spans" }, span("1", "Last hour"), span("24", "Last day")),
    row(
      plot("Rate/s", points, ["pushed", "acked"], brief),
      plot("Backlog", points, ["pending"], brief),
      plot("Oldest event", points, ["age"], duration),
    ),
    card("Workers", workerTable(workers),
      figures.workers > workers.length ? note(`The first ${workers.length} of ${whole(figures.workers)}.`) : null),
    row(card("Deepest keys", keyTable(queue, keys.deepest)), card("Oldest keys", keyTable(queue, keys.oldest))),
    historyCard(queue, history),
    card("Settings", facts(Object.entries(settings).map(([name, value]) => [quoted(name), value]), "settings")),
  ];
}

function workerTable(workers) {
  return table(workers, [
    ["Worker", (w) => quoted(w.name)],
    ["Status", (w) => w.status],
    ["Inbox", (w) => [element("meter", { value: w.inbox, max: w.capacity || 1 }), `${whole(w.inbox)} of ${whole(w.capacity)}`]],
    ["Concurrency", (w) => whole(w.concurrency), "number"],
    ["Leased keys", (w) => whole(w.leased), "number"],
    ["Assigned keys", (w) => whole(w.assigned), "number"],
    ["Pace/s", (w) => brief(w.pace), "number"],
    ["Acked", (w) => whole(w.acked), "number"],
    ["Here for", (w) => duration(w.age), "number"],
  ], "No worker is connected.");
}

function keyTable(queue, keys) {
  return table(keys, [
    ["Key", (k) => keyLink(queue, k.key)],
    ["Status", (k) => element("span", { class: k.status === "held" ? "bad" : undefined }, k.status)],
    ["Pending", (k) => whole(k.pending), "number"],
    ["Age", (k) => duration(k.age), "number"],
  ], "Nothing is pending.");
}

function historyCard(queue, entries) {
  return card("History", entries === null ? note("The history cannot be read: see the server's log.") : table(entries, [
    ["Time", (e) => new Date(e.time).toLocaleString()],
    ["What", (e) => e.kind],
    ["Key", (e) => (e.key === null ? "" : keyLink(queue, e.key))],
    ["Worker", (e) => quoted(e.worker)],
    ["Detail", (e) => quoted([e.detail, e.actor && `by ${e.actor}`].filter(Boolean).join(", "))],
  ], "Nothing has been recorded."));
}

/** What a key is waiting for, by its status. */
const SENTENCES = {
  empty: () => "This key has nothing unfinished.",
  ready: () => "It is ready, and waits for its turn at a worker.",
  leased: (k) => ["It has been leased by ", quoted(k.worker || "an unnamed worker"), ` for ${duration(k.leasedFor)}.`],
  backoff: (k) => `Its first event failed, and is tried again in ${duration(k.wait)}.`,
  delayed: (k) => `Its first event is delayed, and is due in ${duration(k.wait)}.`,
  held: (k) => `It is held at its first event, ${k.wait === null ? "until an operator resumes or skips it" : `which is tried again in ${duration(k.wait)}`}.`,
  "rate-limited": (k) => `It has reached rate_per_key, and goes on in ${duration(k.wait)}.`,
  paused: () => "It is ready, but the queue is paused.",
  "no-worker": () => "It is ready, but no worker that may take it is connected.",
  deferred: () => "It is ready, but an inbox is full, and on_overflow makes it wait.",
  handover: (k) => `An earlier lease may still be running, for ${duration(k.wait)} more.`,
  suspect: () => "Its first event was lost repeatedly, and waits for a worker that can try it alone.",
  "in-flight": (k) => `An SQS consumer has received its first events, and has ${duration(k.wait)} to delete them.`,
  debounced: (k) => `It waits for debounce, and is due in ${duration(k.wait)} unless another event arrives.`,
  limited: (k) => `It is ready, but ${LIMITS[k.limit] ?? "it is at a limit"}.`,
};

const LIMITS = {
  LIMIT_TENANT_PAUSED: "its tenant is paused",
  LIMIT_TENANT_THROTTLED: "a handler has throttled its tenant",
  LIMIT_TENANT_RATE: "its tenant has reached its rate",
  LIMIT_TENANT_CONCURRENCY: "its tenant has reached its concurrency",
  LIMIT_QUEUE_THROTTLED: "a handler has throttled the queue",
  LIMIT_QUEUE_RATE: "the queue has reached rate_per_queue",
  LIMIT_QUEUE_CONCURRENCY: "the queue has reached concurrency_per_queue",
};

async function keyView({ queue, key: name }) {
  const { key, history } = await fetchView("key", { queue, key: name });
  const sentence = SENTENCES[key.status]?.({ ...key, wait: key.status === "held" ? key.wait : key.wait ?? 0 }) ?? key.status;
  return [
    card(null,
      element("p", { class: "sentence" }, sentence, key.banned ? " Its pushes are refused: it is banned." : null),
      facts([
        ["Status", key.status],
        ["Pending events", whole(key.pending)],
        ["First event", key.pending ? key.first : "none"],
        ["Due for", duration(key.age)],
        ["Failures", alarming(key.failures)],
        ["Worker", key.worker ? quoted(key.worker) : "none"],
      ])),
    key.failure ? card("Last failure", quoted(key.failure)) : null,
    historyCard(queue, history),
  ];
}

const [trail, find, fault, view] = ["trail", "find", "fault", "view"].map((id) => document.getElementById(id));
const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
let timer;

async function refresh() {
  const [hash, { queue, key }] = [location.hash, place()];
  const outcome = await (!queue ? queuesView : key === undefined ? queueView : keyView)(place()).catch((error) => error);
  if (hash !== location.hash) return;
  fault.hidden = !(outcome instanceof Error);
  if (outcome instanceof Error) {
    fault.textContent = outcome instanceof TypeError ? "The server does not answer. Trying again…" : outcome.message;
  } else if (getSelection().isCollapsed || !view.hasChildNodes()) {
    // Drawing again would take away what somebody has selected to copy.
    view.replaceChildren(...outcome.filter(Boolean));
  }
  clearTimeout(timer);
  timer = setTimeout(() => document.hidden || refresh(), REFRESH);
}

function navigate() {
  const { queue, key } = place();
  const steps = [link({}, "Keylane"), queue && link({ queue }, quoted(queue)), queue && key && quoted(key)];
  trail.replaceChildren(...steps.filter(Boolean));
  document.title = queue ? `${queue} · Keylane` : "Keylane";
  find.hidden = !queue;
  view.replaceChildren();
  refresh();
}

find.addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = new URLSearchParams({ queue: place().queue, key: find.elements.key.value });
});
addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
navigate();
