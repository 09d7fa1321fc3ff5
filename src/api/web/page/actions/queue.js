// The buttons that change a queue.

import { change } from "../api.js";
import { ask, field, paragraph, perform } from "../dialog.js";
import { button, element } from "../dom.js";
import { count, quoted } from "../format.js";
import { payloadFields, payloadFrom } from "../payload.js";
import { keyLink } from "../place.js";
import { warning } from "../widgets.js";

/** Settings under which the server deletes events, state or dead letters, or gives up on events. */
const DESTRUCTIVE = /^(event_ttl|state_ttl|dead_ttl|retention|keep|on_loss|on_exhausted|fan_out)(\.|$)/;

/** @param {string} queue */
export function pauseQueue(queue) {
  return button("Pause", () => perform(() => change("PauseQueue", { queue }).then(() => "Paused deliveries.")));
}

/** @param {string} queue */
export function resumeQueue(queue) {
  const resume = () => change("ResumeQueue", { queue }).then(() => "Resumed deliveries.");
  return button("Resume queue", () => perform(resume), "primary");
}

/** @param {Api.Queue} queue */
export function purgeQueue({ name: queue, pending, timers }) {
  const open = () =>
    ask({
      title: "Purge this queue?",
      content: [
        paragraph(
          "This deletes every unfinished event and timer of ",
          quoted(queue),
          `, now ${count(pending, "event")} and ${count(timers, "timer")}. It cannot be undone.`,
        ),
        field("Type the queue's name to confirm", "name", { required: true }),
      ],
      confirm: "Purge queue",
      destroys: true,
      async action({ name }) {
        if (name !== queue) throw new Error(`That is not the queue's name. Type ${queue} to purge it.`);
        return `Purged ${count((await change("PurgeQueue", { queue })).purged, "event")}.`;
      },
    });
  return button("Purge…", open, "danger");
}

/**
 * Saves a setting, or first asks again if it can destroy data.
 * @param {string} queue
 * @param {string} name
 * @param {string} value
 */
async function saveSetting(queue, name, value) {
  const assignment = () => ["Set ", quoted(name), " to ", quoted(value)];
  const save = () => change("UpdateQueue", { queue, settings: { [name]: value } }).then(() => [assignment(), "."]);
  if (!DESTRUCTIVE.test(name)) return save();
  ask({
    title: "Change what is kept?",
    content: [
      paragraph(assignment(), " in ", quoted(queue), "?"),
      warning("This setting decides what the server deletes or gives up on. It can apply to what is already stored."),
    ],
    confirm: "Change it",
    destroys: true,
    action: save,
  });
  return null;
}

/**
 * @param {string} queue
 * @param {string} [name] If undefined, the dialog asks for it.
 * @param {string} [value]
 */
export function changeSetting(queue, name, value) {
  const open = () =>
    ask({
      title: "Change a setting",
      content: [
        name === undefined && field("Name, such as priority.refund", "name", { required: true }),
        field(name === undefined ? "Value" : quoted(name), "value", { value, required: true }),
        paragraph("The value ", element("code", {}, "default"), " resets it."),
      ],
      confirm: "Save",
      action: (values) => saveSetting(queue, name ?? values.name?.trim() ?? "", values.value ?? ""),
    });
  return button(name === undefined ? "Add a setting…" : "Change…", open);
}

/**
 * @param {string} queue
 * @param {string} [key]
 */
export function pushTestEvent(queue, key) {
  const open = () =>
    ask({
      title: "Push a test event",
      content: [
        paragraph("The workers of ", quoted(queue), " handle it like any other event."),
        key === undefined ? field("Key", "key", { required: true }) : paragraph("Its key is ", quoted(key), "."),
        field("Type (optional)", "type"),
        payloadFields(),
      ],
      confirm: "Push",
      async action(values) {
        const event = { key: key ?? values.key, type: values.type, payload: payloadFrom(values) };
        const { id } = await change("PushTestEvent", { queue, ...event });
        return [`Pushed event ${id} to `, keyLink(queue, event.key), "."];
      },
    });
  return button("Push a test event…", open);
}
