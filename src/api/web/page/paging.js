// Lists are shown one page at a time. The page's token is in the address, so the browser's Back button goes back.

import { link } from "./place.js";
import { choices } from "./widgets.js";

export const PAGE_SIZE = 50;

/** Ranking and filtering can visit every item of a list. A longer list is visited only on request, and seldom. */
export const SCAN_LIMIT = 100_000;

/**
 * The fields of a request for the page that `place` names.
 * @param {Place} place
 */
export const pageOf = (place, pageSize = PAGE_SIZE) => ({ pageSize, pageToken: place.page });

/**
 * @param {Place} place
 * @param {{ nextPageToken?: string }} page
 */
export function pager(place, { nextPageToken }) {
  if (!place.page && !nextPageToken) return null;
  return choices(
    "Pages",
    place.page && link({ ...place, page: "" }, "First page"),
    nextPageToken && link({ ...place, page: nextPageToken }, "Next page"),
  );
}
