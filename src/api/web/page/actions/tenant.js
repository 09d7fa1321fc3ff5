// The buttons that change a tenant.

import { change } from "../api.js";
import { ask, field, paragraph, perform } from "../dialog.js";
import { button, element } from "../dom.js";
import { quoted } from "../format.js";

/**
 * @param {string} queue
 * @param {Api.Tenant} tenant
 */
export function pauseOrResumeTenant(queue, { name: tenant, paused, limit }) {
  const isStopped = paused || limit === "LIMIT_TENANT_THROTTLED";
  async function toggle() {
    await change(isStopped ? "ResumeTenant" : "PauseTenant", { queue, tenant });
    return [isStopped ? "Resumed " : "Paused ", quoted(tenant), "."];
  }
  return button(isStopped ? "Resume" : "Pause", () => perform(toggle));
}

/**
 * @param {string} queue
 * @param {Api.Tenant} tenant
 */
export function changeTenant(queue, { name: tenant, settings: before }) {
  const open = () =>
    ask({
      title: "Change a tenant",
      content: [
        paragraph("These apply to ", quoted(tenant), ". The value ", element("code", {}, "default"), " resets one."),
        Object.keys(before)
          .sort()
          .map((name) => field(name, name, { value: before[name], required: true })),
      ],
      confirm: "Save",
      async action(values) {
        // A value that is sent becomes the tenant's own, and no longer follows the queue's default.
        const changed = Object.entries(values).filter(([name, value]) => value !== before[name]);
        if (changed.length === 0) return "Nothing was changed.";
        await change("UpdateTenant", { queue, tenant, settings: Object.fromEntries(changed) });
        return ["Changed ", quoted(tenant), "."];
      },
    });
  return button("Change…", open);
}
