// Showing an overview, through the filter.

import { showDetails } from "./details.js";
import { byId } from "./dom.js";
import { fittingHolders, followHolders } from "./holders.js";
import { showCauses } from "./lists.js";
import { filterMap, showMap } from "./map.js";
import { addresses, isOnFleet, place } from "./router.js";
import { markPressed } from "./search.js";
import { showSummary } from "./summary.js";
import { showTables } from "./tables.js";

// With more to show, the map is compact unless the user has said otherwise.
const ROOMY_NODES = 60;

const compact = byId("compact");
let overview = null;
let drawn = {}; // What the map was last drawn from.
let hasChosenSize = false;

function drawMap(q) {
  const holders = fittingHolders(q);
  if (drawn.overview === overview && drawn.q === q && drawn.holders === holders) return;
  if (drawn.overview !== overview) {
    showSummary(overview);
    showMap(overview.nodes);
  }
  drawn = { overview, q, holders };
  const shown = filterMap(q, holders, overview);
  if (!hasChosenSize) compact.checked = shown > ROOMY_NODES;
  byId("map").classList.toggle("compact", compact.checked);
}

function draw() {
  if (!overview) return;
  const { q, node } = place();
  if (isOnFleet()) {
    byId("fleet").classList.remove("loading");
    drawMap(q);
    showCauses(overview.waiting);
    showTables(overview, q);
    markPressed();
  }
  showDetails(overview.nodes.find(({ name }) => name === node));
}

// It may be the same object as last time, as ages move on while the fleet stands still.
export function showOverview(latest) {
  overview = latest;
  draw();
}

addresses.addEventListener("change", draw);
followHolders(draw);
compact.addEventListener("change", () => {
  hasChosenSize = true;
  byId("map").classList.toggle("compact", compact.checked);
});
