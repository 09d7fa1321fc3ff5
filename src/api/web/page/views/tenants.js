// A queue's tenants, or one of them.

import { changeTenant, pauseOrResumeTenant } from "../actions/tenant.js";
import { read } from "../api.js";
import { cached } from "../cache.js";
import { element, form } from "../dom.js";
import { brief, duration, enumName, quoted, whole } from "../format.js";
import { pageOf, pager } from "../paging.js";
import { go, link } from "../place.js";
import { mayChange } from "../session.js";
import { badge, card, choices, table } from "../widgets.js";

const ORDERS = { "": "Unsorted", backlog: "Largest", age: "Oldest", rate: "Fastest" };

/**
 * @param {Api.Queue} queue
 * @param {Place} place
 */
export async function tenantsView({ name: queue }, place) {
  const page = await readTenants(queue, place);
  const here = { queue, tab: "tenants" };
  const current = place.tenant ? undefined : (place.sort ?? "");
  const orders = Object.entries(ORDERS).map(([sort, label]) => link({ ...here, sort }, label, sort === current));
  const label = "Find a tenant";
  const input = element("input", { type: "search", name: "tenant", "aria-label": label, placeholder: label });
  const list = table(
    page.tenants,
    (it) => it.name,
    [
      ["Tenant", (it) => [quoted(it.name), it.limit && badge(enumName(it.limit).replace("tenant-", ""))], "text"],
      ["Pending", (it) => whole(it.pending), "number"],
      ["Keys", (it) => whole(it.keys), "number"],
      ["Leased keys", (it) => whole(it.leasedKeys), "number"],
      ["Oldest", (it) => duration(it.oldestAge), "number"],
      ["Sent/s", (it) => (it.deliveryRate === undefined ? "" : brief(it.deliveryRate)), "number"],
      ["Own settings", (it) => it.overridden?.map((name) => `${name}=${it.settings[name]}`).join(" "), "text"],
      mayChange(queue) && ["Actions", (it) => [pauseOrResumeTenant(queue, it), changeTenant(queue, it)], "actions"],
    ],
    "No key starts with a {name}, and no tenant has settings of its own.",
  );
  const search = form("tenant", ({ tenant }) => go({ ...here, tenant }), input);
  return card("Tenants", [choices("Order", orders), search], list, pager(place, page));
}

/**
 * @param {string} queue
 * @param {Place} place
 * @returns {Promise<Api.Reads["ListTenants"]>}
 */
async function readTenants(queue, place) {
  if (place.tenant) return { tenants: [(await read("GetTenant", { queue, tenant: place.tenant })).tenant] };
  const order = `TENANT_ORDER_${place.sort?.toUpperCase() ?? "UNSPECIFIED"}`;
  // Without `trackedOnly`, every plain key would be listed as a tenant of its own.
  const list = () => read("ListTenants", { queue, order, trackedOnly: true, ...pageOf(place) });
  return place.sort ? cached("tenants", list) : list();
}
