// The words of the filter that the map cannot judge, as it knows only a holder's id, name, owner
// and project. The server says which running workloads fit them.

import { getJson, poll } from "./api.js";
import { wordsOf } from "./filter.js";
import { addresses, place } from "./router.js";

const MAP_STATES = [
  ...["claimed", "shared", "quarantined", "unavailable", "foreign", "closed", "reserved", "free"],
  ...["fake", "cordoned", "draining", "unwell", "not-ready", "lost"],
];

const needsServer = (word) =>
  /^(label|is):./.test(word) && !MAP_STATES.includes(word.replace(/^is:/, ""));

const serverWords = (query) => wordsOf(query).filter(needsServer).join(" ");
export const mapWords = (query) => wordsOf(query).filter((word) => !needsServer(word)).join(" ");

const NOBODY = new Set();
let known = { q: "", ids: NOBODY };

// The ids of the workloads that fit, or null if the filter has no such word.
export function fittingHolders(query) {
  const q = serverWords(query);
  if (!q) return null;
  return q === known.q ? known.ids : NOBODY;
}

export function followHolders(onChange) {
  async function ask() {
    const q = serverWords(place().q);
    if (!q) return;
    const { ids } = await getJson(`workloads?${new URLSearchParams({ view: "ids", q })}`);
    const isSame = q === known.q && String(ids) === String([...known.ids]);
    if (isSame || q !== serverWords(place().q)) return;
    known = { q, ids: new Set(ids) };
    onChange();
  }
  // The list shows a refusal of the filter, and the poll tries again.
  addresses.addEventListener("change", () => ask().catch(() => {}));
  poll(ask);
}
