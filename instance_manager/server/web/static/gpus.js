// What one GPU is doing, and how that is drawn and told.

import { element, link, userName, userText } from "./dom.js";
import { named, ownerColour, ownerMark } from "./owners.js";
import { listed, plural, size } from "./formatting.js";
import { workloadAddress } from "./router.js";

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

const line = (...parts) => element("div", "", ...parts);

function describeClaim({ owner, id, name, bytes }) {
  const workload = link(workloadAddress(id), userName(name), ` (${id})`);
  const amount = element("span", "quiet unbroken", bytes ? size(bytes) : "whole");
  return element("div", "holder", named(owner), line(workload, " · ", amount));
}

// A list of lines.
export function describeGpu(gpu) {
  const held = gpu.foreignBytes && size(gpu.foreignBytes);
  const kinds = kindsOf(gpu);
  const foreign = `processes that gim did not start: ${gpu.foreign ?? "unknown"}`;
  return [
    element("b", "", listed(`GPU ${gpu.index}`, modelOf(gpu), gpu.bytes && size(gpu.bytes))),
    ...claimsOf(gpu).map(describeClaim),
    gpu.unlisted && line(`and ${plural(gpu.unlisted, "smaller share")}`),
    kinds.includes("foreign") && line(listed(foreign, held)),
    gpu.trouble && element("div", "bad", userText(gpu.trouble), " · ", userText(gpu.uuid)),
    gpu.exclusive && line("exclusive-process mode, so no shares"),
    gpu.reservation && line(`reserved (${gpu.reservation})`),
    kinds.includes("free") && line("free"),
    kinds.includes("closed") && line("unclaimed, and its node takes no new work"),
  ];
}
