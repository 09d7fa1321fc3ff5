// The cluster's nodes, and the shards of its pool.

import { read } from "../api.js";
import { duration, quoted, whole } from "../format.js";
import { isServerAdmin } from "../session.js";
import { badge, card, facts, failure, note, table, warning } from "../widgets.js";

/** @param {string} [address] */
const node = (address) => quoted(address || "this server");

/** @param {string[]} [addresses] */
const nodeList = (addresses = []) => addresses.map((address, index) => [index > 0 && ", ", node(address)]);

export async function clusterView() {
  const shards = isServerAdmin()
    ? read("ListShards", {}).then(shardTable, failure)
    : note('The pool of shards is shown on the --listen port, to a token with admin = ["*"].');
  const { id, term, version, problem, members } = await read("GetCluster", {});
  const summary = facts([
    ["Id", id ?? "none yet"],
    ["Term", whole(term)],
    ["Version", whole(version ?? 1)],
  ]);
  return [
    card("Cluster", null, problem && warning(quoted(problem)), summary),
    card("Nodes", null, nodeTable(members)),
    card("Shards", null, await shards),
  ];
}

/** @param {Api.Member[]} [members] */
function nodeTable(members) {
  return table(
    members,
    (it) => it.id,
    [
      ["Node", (it) => node(it.address), "text"],
      ["Role", (it) => badge(it.role)],
      ["State", (it) => badge(it.inSync ? "in sync" : "out of sync")],
      ["Entries behind", (it) => (it.lag ? whole(it.lag) : "unknown"), "number"],
      ["Last heard", (it) => it.silence && `${duration(it.silence)} ago`, "number"],
      ["Id", (it) => it.id],
    ],
    "This node has not been added to a cluster.",
  );
}

/** @param {Api.Reads["ListShards"]} pool */
function shardTable({ shards, drained }) {
  const list = table(
    shards,
    (it) => String(it.number),
    [
      ["Shard", (it) => String(it.number)],
      ["State", (it) => badge(it.leader === undefined ? "no leader" : it.settled ? "settled" : "moving")],
      ["Leader", (it) => it.leader !== undefined && node(it.leader)],
      ["Replicas", (it) => nodeList([...(it.voters ?? []), ...(it.learners ?? [])]), "text"],
      ["Planned", (it) => !it.settled && nodeList(it.planned), "text"],
      ["Entries behind", (it) => whole(it.lag), "number"],
      ["Queues", (it) => whole(it.queues), "number"],
    ],
    "There is no pool of shards yet. Every queue is on shard 0, which all nodes hold.",
  );
  return [list, drained && note("Drained, and given no shards: ", nodeList(drained))];
}
