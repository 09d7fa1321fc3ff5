// Chooses the view for the address, and keeps it drawn.

import { CallError, read, readSession } from "./api.js";
import { closeDialogs } from "./dialog.js";
import { byId } from "./dom.js";
import { growthText } from "./explain.js";
import { messageOf } from "./format.js";
import { header } from "./header.js";
import { clearNotice } from "./notice.js";
import { patch } from "./patch.js";
import { currentPlace } from "./place.js";
import { refresh, startPolling } from "./poll.js";
import { endSession, session, startSession, token } from "./session.js";
import { measure } from "./timeline.js";
import { clusterView } from "./views/cluster.js";
import { deadView } from "./views/dead.js";
import { historyView } from "./views/history.js";
import { keyView } from "./views/key.js";
import { keysView } from "./views/keys.js";
import { queueView } from "./views/queue.js";
import { queuesView } from "./views/queues.js";
import { settingsView } from "./views/settings.js";
import { signInView } from "./views/sign-in.js";
import { tenantsView } from "./views/tenants.js";
import { schedulesView, timersView } from "./views/timers.js";
import { workersView } from "./views/workers.js";
import { note, warning } from "./widgets.js";

/** @type {Record<string, (queue: Api.Queue, place: Place) => Promise<Content>>} */
const TAB_VIEWS = {
  keys: keysView,
  dead: deadView,
  workers: workersView,
  tenants: tenantsView,
  timers: timersView,
  schedules: schedulesView,
  history: historyView,
  settings: settingsView,
};

const view = byId("view");

/**
 * @param {Place} place
 * @returns {Promise<Content>}
 */
async function load(place) {
  if (!place.queue) return place.tab === "cluster" ? clusterView() : queuesView(place);
  const { queue } = await read("GetQueue", { queue: place.queue, partial: true });
  measure([queue]);
  const tabView = Object.entries(TAB_VIEWS).find(([tab]) => tab === place.tab)?.[1];
  const missing = queue.unavailableShards;
  return [
    !!missing && warning(`Shards that do not answer, and are left out here: ${missing}.`),
    queue.growth && warning(growthText(queue.growth)),
    await (tabView ?? (place.key ? keyView : queueView))(queue, place),
  ];
}

/** @type {import("./poll.js").Redraw} */
async function redraw(replaced) {
  const place = currentPlace();
  try {
    if (!session()) {
      startSession(await readSession());
      patch(byId("header"), header(place));
    }
    const content = await load(place);
    if (!replaced.aborted) draw(content);
    return true;
  } catch (error) {
    return !replaced.aborted && drawFailure(error);
  }
}

/**
 * Returns whether another try may succeed.
 * @param {unknown} error
 */
function drawFailure(error) {
  const status = error instanceof CallError ? error.status : undefined;
  if (!session()?.readOnlyPort && (status === 401 || (status === 403 && token() && !session()))) {
    // On a first visit, the form itself says that a token is needed.
    const refusal = token() || !messageOf(error).includes("token") ? messageOf(error) : "";
    endSession();
    closeDialogs();
    patch(byId("header"), header({}));
    view.replaceChildren();
    draw(signInView(), refusal);
    view.querySelector("input")?.focus();
    return false;
  }
  // Through an outage, the last figures are better than none.
  const keepsView = view.ariaBusy === null && status !== 403 && status !== 404;
  if (keepsView) patch(byId("fault"), `${messageOf(error)} What is shown may be out of date.`);
  else draw(null, messageOf(error));
  return true;
}

/** @param {Content} content */
function draw(content, fault = "") {
  patch(byId("fault"), fault);
  const focused = document.activeElement;
  patch(view, content);
  view.ariaBusy = null;
  // The next Tab should not start again from the top of the page.
  if (!focused?.isConnected) view.focus({ preventScroll: true });
}

function showLoading() {
  const place = currentPlace();
  document.title = place.queue ? `${place.queue} · Keylane` : "Keylane";
  patch(byId("header"), header(place));
  draw(note("Loading…"));
  view.ariaBusy = "true";
}

addEventListener("hashchange", () => {
  closeDialogs();
  clearNotice();
  showLoading();
  refresh();
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || document.activeElement?.matches("input, textarea, dialog *")) return;
  event.preventDefault();
  document.getElementById("search")?.focus();
});

showLoading();
startPolling(redraw);
