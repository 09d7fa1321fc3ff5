// Keeps the results of reads that may be costly, so that they are not repeated with every redraw.

/** A result is kept for this many times as long as it took. So an open page keeps a shard busy for 2% of the time. */
const KEEP_FACTOR = 50;

/** @type {Map<string, { version: string, value: unknown, expires: number }>} */
const kept = new Map();

/**
 * @template Value
 * @param {string} name One result is kept for each name, until the view changes or an action is taken.
 * @param {() => Promise<Value>} load
 * @param {{ version?: string, atLeast?: number }} [options] Another `version` makes the result stale at once.
 * @returns {Promise<Value>}
 */
export async function cached(name, load, { version = "", atLeast = 0 } = {}) {
  const start = performance.now();
  const entry = kept.get(name);
  if (entry?.version === version && start < entry.expires) return /** @type {Value} */ (entry.value);
  const value = await load();
  const end = performance.now();
  kept.set(name, { version, value, expires: end + Math.max(atLeast, KEEP_FACTOR * (end - start)) });
  return value;
}

export function clearCache() {
  kept.clear();
}
