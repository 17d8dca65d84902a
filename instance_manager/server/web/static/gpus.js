// What one GPU is doing, and how that is drawn and told.

import { element } from "./dom.js";
import { named, ownerColour, ownerMark } from "./owners.js";
import { listed, plural, size } from "./formatting.js";

export const claimsOf = (gpu) => gpu.claims ?? [];
export const partOf = (gpu, claim) => (claim.bytes && gpu.bytes ? claim.bytes / gpu.bytes : 1);
export const modelOf = (gpu) => gpu.model + (gpu.fake ? " (fake)" : "");

// The map shows these only on a GPU that would otherwise be free.
const IDLE_STATES = ["closed", "reserved"];

// Each is a class in map.css, an entry of the legend, and a word for the filter.
export function kindsOf(gpu) {
  const shown = gpu.states.filter((state, at) => !at || !IDLE_STATES.includes(state));
  return gpu.fake ? [...shown, "fake"] : shown;
}

// Shares fill the square from the bottom, each in its owner's colour.
function fill(gpu) {
  let reached = 0;
  const bands = claimsOf(gpu).map((claim) => {
    const from = reached;
    reached += 100 * partOf(gpu, claim);
    return `${ownerColour(claim.owner)} ${from}% ${reached}%`;
  });
  return `linear-gradient(to top, ${bands.join()}, var(--unshared) ${reached}%)`;
}

export function drawGpu(gpu) {
  const [claim] = claimsOf(gpu);
  const made = element("span", `gpu ${kindsOf(gpu).join(" ")}`);
  if (!claim) return made;
  const [mark, colour] = [ownerMark(claim.owner), ownerColour(claim.owner)];
  made.dataset.mark = claimsOf(gpu).every(({ owner }) => owner === claim.owner) ? mark : "+";
  made.style.background = claim.bytes ? fill(gpu) : colour;
  return made;
}

export function describeGpu(gpu) {
  const line = (...parts) => element("div", "line", ...parts);
  const claim = ({ owner, id, name, bytes }) =>
    line(named(owner), listed(`${name} (${id})`, bytes ? size(bytes) : "whole"));
  const held = gpu.foreignBytes && size(gpu.foreignBytes);
  const kinds = kindsOf(gpu);
  return element(
    "div",
    "about",
    element("b", "", listed(`GPU ${gpu.index}`, modelOf(gpu), gpu.bytes && size(gpu.bytes))),
    ...claimsOf(gpu).map(claim),
    gpu.unlisted && line(`and ${plural(gpu.unlisted, "smaller share")}`),
    gpu.foreign && line(listed(`processes that gim did not start: ${gpu.foreign}`, held)),
    gpu.trouble && element("div", "bad", listed(gpu.trouble, gpu.uuid)),
    gpu.exclusive && line("exclusive-process mode, so no shares"),
    gpu.reservation && line(`reserved (${gpu.reservation})`),
    kinds.includes("free") && line("free"),
    kinds.includes("closed") && line("idle, and its node takes no new work"),
  );
}
