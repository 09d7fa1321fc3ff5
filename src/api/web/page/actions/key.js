// The buttons that change a key.

import { CallError, change, read } from "../api.js";
import { ask, field, paragraph, perform } from "../dialog.js";
import { button } from "../dom.js";
import { count, messageOf, quoted } from "../format.js";
import { announceFailure } from "../notice.js";
import { payloadFields, payloadFrom } from "../payload.js";
import { warning } from "../widgets.js";

/**
 * @param {string} queue
 * @param {Api.Key} key
 */
export function resumeKey(queue, { key }) {
  async function resume() {
    const { resumed } = await change("ResumeKey", { queue, key });
    return resumed ? ["Resumed ", quoted(key), "."] : [quoted(key), " was no longer waiting for a retry."];
  }
  return button("Resume", () => perform(resume), "primary");
}

/** @param {Api.Queue} queue */
export function resumeHeldKeys({ name: queue, heldKeys }) {
  const open = () =>
    ask({
      title: "Resume all held keys?",
      content: paragraph(`This tries ${count(heldKeys, "held key")} of `, quoted(queue), " again, with all attempts."),
      confirm: "Resume all",
      action: async () => `Resumed ${count((await change("ResumeKey", { queue, all: true })).resumed, "key")}.`,
    });
  return button("Resume all…", open);
}

/**
 * @param {string} queue
 * @param {Api.Key} key
 */
export function skipEvent(queue, { key, firstId: id }) {
  const open = () =>
    ask({
      title: `Skip event ${id}?`,
      content: paragraph("It becomes a dead letter, and the later events of ", quoted(key), " go on without it."),
      confirm: "Skip event",
      destroys: true,
      async action() {
        // With the id, the server skips no other event than the one that the dialog names.
        const skipped = await change("SkipKey", { queue, key, id });
        if (!skipped.id) throw new Error(`Nothing was skipped, because event ${id} is no longer the key's first.`);
        return `Skipped event ${id}.`;
      },
    });
  return button("Skip…", open, "danger");
}

/**
 * @param {string} queue
 * @param {Api.Key} key
 */
export function replacePayload(queue, { key, firstId: id }) {
  async function open() {
    let current, problem;
    try {
      current = (await read("Peek", { queue, key, pageSize: 1 })).events?.find((event) => event.id === id);
    } catch (error) {
      // Only damage is a reason to replace a payload without seeing it.
      if (!(error instanceof CallError && error.status === 500)) return announceFailure(error);
      problem = warning(`Its present payload cannot be read: ${messageOf(error)}`);
    }
    ask({
      title: `Replace the payload of event ${id}`,
      content: [
        paragraph(
          "The event keeps its place in ",
          quoted(key),
          ", and is tried again at once. Its present payload is lost.",
        ),
        problem && [problem, field("Type, if the event is damaged and had one", "type")],
        payloadFields(current?.payload),
      ],
      confirm: "Replace and resume",
      destroys: true,
      async action(values) {
        await change("ReplaceEvent", { queue, key, id, type: values.type, payload: payloadFrom(values) });
        return `Replaced the payload of event ${id}.`;
      },
    });
  }
  return button("Replace payload…", open);
}

/**
 * @param {string} queue
 * @param {Api.Key} key
 */
export function purgeKey(queue, { key, pending }) {
  const open = () =>
    ask({
      title: "Purge this key?",
      content: paragraph(
        "This deletes the timers and unfinished events of ",
        quoted(key),
        `, now ${count(pending, "event")}. It cannot be undone.`,
      ),
      confirm: "Purge key",
      destroys: true,
      action: async () => `Purged ${count((await change("PurgeKey", { queue, key })).purged, "event")}.`,
    });
  return button("Purge…", open, "danger");
}

/**
 * @param {string} queue
 * @param {Api.Key} key
 */
export function unbanKey(queue, { key }) {
  const unban = () => change("UnbanKey", { queue, key }).then(() => ["Unbanned ", quoted(key), "."]);
  return button("Unban", () => perform(unban));
}
