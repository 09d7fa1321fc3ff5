// The dead letters of a queue, or of one key.

import { purgeDead, redrive } from "../actions/dead.js";
import { read } from "../api.js";
import { cached } from "../cache.js";
import { button } from "../dom.js";
import { number, quoted, size, time, whole } from "../format.js";
import { announceFailure } from "../notice.js";
import { SCAN_LIMIT, pageOf, pager } from "../paging.js";
import { showEvent } from "../payload.js";
import { keyLink } from "../place.js";
import { mayChange, showsPayloads } from "../session.js";
import { card, table } from "../widgets.js";

/**
 * @param {Api.Queue} queue
 * @param {Place} place
 */
export async function deadView({ name: queue, dead }, place) {
  const { key } = place;
  const list = () => read("ListDeadLetters", { queue, key, ...pageOf(place) });
  // To find one key's, the server may visit all dead letters.
  const page = await (key && number(dead) > SCAN_LIMIT ? cached("dead", list) : list());
  const all = key ? { key } : /** @type {const} */ ({ all: true });
  return card(
    key ? "Dead letters of this key" : "Dead letters",
    page.deadLetters && mayChange(queue) && [redrive(queue, all), purgeDead(queue, all)],
    table(
      page.deadLetters,
      (it) => it.id,
      [
        ["Key", (it) => keyLink(queue, it.key), "text"],
        ["Event", (it) => it.id],
        ["Since", (it) => time(it.deadTime)],
        ["Attempts", (it) => whole(it.attempts), "number"],
        ["Size", (it) => size(it.bytes), "number"],
        ["Reason", (it) => quoted(it.reason), "text"],
        showsPayloads() && ["Actions", (it) => actions(queue, it.id), "actions"],
      ],
      "There are no dead letters.",
    ),
    pager(place, page),
  );
}

/**
 * @param {string} queue
 * @param {string} id
 */
function actions(queue, id) {
  const view = () => read("GetDeadLetter", { queue, id }).then(({ event }) => showEvent(event), announceFailure);
  return [button("View", view), mayChange(queue) && [redrive(queue, { id }), purgeDead(queue, { id })]];
}
