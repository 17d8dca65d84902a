// Showing an overview, through the filter.

import { refreshDetails } from "./details.js";
import { byId, setText } from "./dom.js";
import { filterMap, showMap } from "./map.js";
import { showSummary } from "./summary.js";
import { showTables } from "./tables.js";

// With more to show, the map is compact unless the user has said otherwise.
const ROOMY_NODES = 60;

const [filter, compact] = [byId("filter"), byId("compact")];
let view = null;
let now = 0;
let hasChosenSize = false;

function applyFilter() {
  if (!view) return;
  const shown = filterMap(filter.value, view);
  if (!hasChosenSize) compact.checked = shown > ROOMY_NODES;
  byId("map").classList.toggle("compact", compact.checked);
  showTables(view, filter.value, now);
  for (const entry of document.querySelectorAll(".legend button")) {
    entry.ariaPressed = String(entry.value === filter.value);
  }
}

// `next` is null if nothing but the time has changed.
export function show(next, serverTime) {
  now = serverTime;
  if (!next) return showTables(view, filter.value, now);
  view = next;
  setText(byId("cluster"), `cluster ${view.cluster}`);
  showSummary(view);
  showMap(view.nodes);
  refreshDetails(view.nodes);
  applyFilter();
}

export function warning() {
  if (view.paused) return "The store was restored: no machine starts or ends until `gim resume`.";
  return view.configRefused ? "The config file's last edit was refused; `gim pools` says why." : "";
}

filter.addEventListener("input", applyFilter);
compact.addEventListener("change", () => {
  hasChosenSize = true;
  applyFilter();
});
for (const legend of document.querySelectorAll(".legend")) {
  legend.addEventListener("click", ({ target }) => {
    const word = target.closest("button")?.value;
    if (!word) return;
    filter.value = filter.value === word ? "" : word;
    applyFilter();
  });
}
