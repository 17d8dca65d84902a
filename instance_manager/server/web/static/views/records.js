// Reading a Workload message. Its JSON leaves out zeros and gives 64-bit integers as strings.

import { size } from "../formatting.js";

const UNITS = Object.entries({ d: 86400, h: 3600, m: 60, s: 1 });
const SIGNALS = { 129: "HUP", 130: "INT", 134: "ABRT", 137: "KILL", 139: "SEGV", 143: "TERM" };

export const stateOf = (workload) => (workload.state ?? "queued").toLowerCase();
export const kindOf = ({ members, spec }) =>
  (members ? "array" : (spec.kind ?? "job")).toLowerCase();
export const titleOf = ({ spec }) =>
  spec.name || spec.command?.[0].split("/").pop() || spec.image || "unnamed";

// Each attempt that the record holds, by replica and then oldest first, with its `number` from 1.
export function attemptsOf({ earlier = [], ended = [], replicas = [] }) {
  return [...earlier, ...ended, ...replicas]
    .map((each) => ({ index: 0, ...each, number: (each.restarts ?? 0) + 1 }))
    .sort((a, b) => a.index - b.index || a.placedAt - b.placedAt);
}

export function runSeconds({ parts, lostAt = Infinity }, now) {
  const ran = ({ state, exit, startedAt }) =>
    Math.min(state === "ENDED" ? exit.at : now, lostAt) - startedAt;
  return Math.max(0, ...parts.filter((part) => part.startedAt).map(ran));
}

// The two largest units, as in the CLI: 45s, 3m20s, 2d4h.
export function duration(seconds) {
  let left = Math.max(0, Math.round(seconds));
  const terms = [];
  for (const [name, unit] of UNITS) {
    const count = Math.floor(left / unit);
    left %= unit;
    if (count || terms.length) terms.push(count ? count + name : "");
  }
  return terms.slice(0, 2).join("") || "0s";
}

export const exitCode = (code) => (code in SIGNALS ? `${code} (SIG${SIGNALS[code]})` : `${code}`);
export const bytes = (amount) => (Number(amount) ? size(Number(amount)) : "");

export function cpus(milli) {
  const count = Number((milli / 1000).toFixed(2));
  return `${count} ${count === 1 ? "CPU" : "CPUs"}`;
}

export function gpusHeld({ gpus = [] } = {}) {
  const share = bytes(gpus[0]?.memoryBytes);
  return gpus.length ? gpus.length + (share && ` × ${share}`) : "";
}
