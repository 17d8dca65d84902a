// The totals at the top, and the legend, whose entries set the filter.

import { byId, element, setText, sync, userName } from "./dom.js";
import { claimsOf, kindsOf, partOf } from "./gpus.js";
import { openList } from "./lists.js";
import { swatch } from "./owners.js";
import { listed, naturally, number, percent, plural } from "./formatting.js";

const MAX_OWNERS = 16;
const GPU_KINDS = {
  free: "free",
  shared: "shared",
  reserved: "reserved",
  foreign: "foreign use",
  quarantined: "quarantined",
  unavailable: "unavailable",
  closed: "on a closed node",
  fake: "fake",
};
const NODE_KINDS = {
  cordoned: "cordoned",
  draining: "draining",
  unwell: "closed by its agent",
  "not-ready": "not ready",
  lost: "lost",
};

const add = (counts, key, amount = 1) => counts.set(key, (counts.get(key) ?? 0) + amount);

function count(nodes) {
  const [kinds, owners] = [new Map(), new Map()];
  for (const node of nodes) {
    for (const state of node.states) add(kinds, state);
    if (!node.states.length) add(kinds, "open");
    for (const gpu of node.gpus) {
      add(kinds, "all");
      for (const kind of kindsOf(gpu)) add(kinds, kind);
      for (const claim of claimsOf(gpu)) add(owners, claim.owner, partOf(gpu, claim));
    }
  }
  return [(kind) => kinds.get(kind) ?? 0, owners];
}

// Those of work are buttons that open their list.
function newTotal({ name, list }) {
  const figure = element("span", "", element("b"), " ", element("span"));
  const card = element(list ? "button" : "div", "card", element("span", "", name), figure);
  if (list) card.addEventListener("click", () => openList(...list));
  return card;
}

function fillTotal(card, { value, note = "", isWarning }) {
  setText(card.lastChild.firstChild, number(value));
  setText(card.lastChild.lastChild, note);
  card.classList.toggle("warning", Boolean(isWarning && value));
}

function showTotals(view, of) {
  const used = of("claimed") + of("shared");
  const share = of("all") && percent((100 * used) / of("all"));
  const waiting = Object.values(view.waiting).reduce((sum, count) => sum + count, 0);
  const wanted = view.requestedGpus ? `for ${plural(view.requestedGpus, "GPU")}` : "";
  const totals = [
    { name: "GPUs claimed", value: used, note: listed(`of ${number(of("all"))}`, share) },
    { name: "GPUs free", value: of("free") },
    { name: "GPUs faulty", value: of("quarantined") + of("unavailable"), isWarning: true },
    { name: "Nodes open", value: of("open"), note: `of ${number(view.nodes.length)}` },
    { name: "Running", value: view.running, list: ["running"] },
    { name: "Waiting", value: waiting, note: wanted, list: ["waiting"] },
    { name: "Holding idle GPUs", value: view.idle, list: ["running", "is:idle"], isWarning: true },
  ];
  sync(byId("totals"), totals, ({ name }) => name, newTotal, fillTotal);
}

// Counts change in place, so that an entry keeps the focus and can be clicked at any moment.
function showLegend(legend, entries) {
  const draw = ({ word, label, sample }) => {
    const entry = element("button", "", sample(), userName(label), element("span", "quiet"));
    entry.value = word;
    return entry;
  };
  const update = (entry, { amount }) => setText(entry.lastChild, number(amount));
  sync(legend, entries, ({ word }) => word, draw, update);
}

export function showSummary(view) {
  const [of, owners] = count(view.nodes);
  showTotals(view, of);
  const largest = [...owners].sort((a, b) => b[1] - a[1]).slice(0, MAX_OWNERS);
  const ownerEntries = largest
    .sort((a, b) => naturally(a[0], b[0]))
    .map(([label, amount]) => {
      return { word: `owner:${label}`, label, amount, sample: () => swatch(label) };
    });
  showLegend(byId("owners"), ownerEntries);
  byId("owners").dataset.more =
    owners.size > MAX_OWNERS ? `and ${plural(owners.size - MAX_OWNERS, "smaller owner")}` : "";
  const entries = (kinds, shape) =>
    Object.entries(kinds).map(([kind, label]) => {
      const sample = () => element("span", `${shape} ${kind}`);
      return { word: `is:${kind}`, label, amount: of(kind), sample };
    });
  const present = [...entries(GPU_KINDS, "gpu"), ...entries(NODE_KINDS, "node")];
  showLegend(byId("kinds"), present.filter(({ amount }) => amount));
}
