// A GPU's details under the pointer, and a node's dialog, which is part of the address.

import { gpuActions, nodeActions } from "./actions.js";
import { serverNow } from "./api.js";
import { byId, element, redraw, sync, userName, userText } from "./dom.js";
import { age, listed, moment } from "./formatting.js";
import { describeGpu, drawGpu } from "./gpus.js";
import { openList } from "./lists.js";
import { stateOf, subjects } from "./map.js";
import { amend, place } from "./router.js";

const GAP = 12;
const [tip, dialog] = [byId("tip"), byId("details")];

// Pairs of a label and a text, for those that apply.
function factsOf(node) {
  const { lastHeard, lastHeardBefore } = node;
  return [
    ["State", stateOf(node) || "ready"],
    ["Reason", node.cordonReason],
    ["Last heard", lastHeard && `${age(serverNow() - lastHeard)} ago, at ${moment(lastHeard)}`],
    // It fell silent under an earlier leader.
    ["Last heard", lastHeardBefore && `before ${moment(lastHeardBefore)}`],
    ["Its agent says", node.note],
    ["Pool", node.pool],
  ].filter(([, text]) => text);
}

function drawFacts(node) {
  const pair = ([label, text]) => [element("dt", "", label), element("dd", "", userText(text))];
  return factsOf(node).flatMap(pair);
}

function showTip({ target, pointerType }) {
  const anchor = pointerType !== "touch" && target.closest(".gpu, .node");
  tip.hidden = !anchor;
  if (!anchor) return;
  const { node, gpu } = subjects.get(anchor);
  const heading = gpu ? listed(node.name, stateOf(node)) : node.name;
  const about = gpu ? describeGpu(gpu) : drawFacts(node);
  const body = element(gpu ? "div" : "dl", gpu ? "about" : "node-facts", ...about);
  tip.replaceChildren(element("div", "quiet", heading), body);
  const { left, top, bottom } = anchor.getBoundingClientRect();
  const fitsBelow = bottom + GAP + tip.offsetHeight < innerHeight;
  const x = Math.max(0, Math.min(left, innerWidth - tip.offsetWidth - 2 * GAP));
  tip.style.translate = `${x}px ${fitsBelow ? bottom + GAP : top - GAP - tip.offsetHeight}px`;
}

const newEntry = (gpu) =>
  element("div", "entry", element("span"), element("div", "about"), gpuActions(gpu));

function fillEntry({ children: [square, about, actions] }, gpu) {
  redraw(square, drawGpu(gpu));
  redraw(about, ...describeGpu(gpu));
  gpuActions(gpu, actions);
}

// Without a node, it closes the dialog.
export function showDetails(node) {
  if (!node) return dialog.close();
  redraw(byId("details-name"), userName(node.name));
  redraw(byId("details-facts"), ...drawFacts(node));
  nodeActions(node, byId("details-actions"));
  sync(byId("details-gpus"), node.gpus, (gpu) => gpu.index, newEntry, fillEntry);
  if (dialog.open) return;
  tip.hidden = true;
  dialog.showModal();
}

byId("map").addEventListener("pointerover", showTip);
byId("map").addEventListener("pointerleave", () => (tip.hidden = true));
byId("map").addEventListener("click", ({ target }) => {
  const { node } = subjects.get(target.closest(".node")) ?? {};
  if (node) amend({ node: node.name });
});

const close = () => amend({ node: "" });
byId("details-close").addEventListener("click", close);
// The "close" event comes late, and an update in between would open the dialog again.
dialog.addEventListener("cancel", close);
dialog.addEventListener("close", () => !dialog.open && place().node && close());
byId("details-work").addEventListener("click", () => {
  const { node } = place();
  close();
  openList("running", `node:${node}`);
});
