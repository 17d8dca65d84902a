// The map: a box for each node, grouped by pool, with a square for each GPU.

import { byId, element, setText, sync, userName, visible } from "./dom.js";
import { matcher, modelTags, searchable } from "./filter.js";
import { claimsOf, drawGpu, kindsOf, modelOf } from "./gpus.js";
import { mapWords } from "./holders.js";
import { listed, naturally, number, plural } from "./formatting.js";

// By the element of a node or a GPU: what it stands for.
export const subjects = new WeakMap();

export const stateOf = (node) => node.states.join(", ").replace("-", " ");

// What the filter can find of a node, of one of its GPUs, or of one claim on that GPU.
function findable(node, gpu, claim) {
  const states = [...node.states, ...(gpu ? kindsOf(gpu) : [])];
  const tags = [`node:${node.name}`, `pool:${node.pool}`, ...states.map((state) => `is:${state}`)];
  if (gpu) tags.push(...modelTags(gpu.model));
  if (claim) tags.push(`owner:${claim.owner}`, `project:${claim.project ?? ""}`);
  const texts = [node.name, node.pool, gpu?.model, gpu?.trouble];
  if (claim) texts.push(claim.owner, claim.name, claim.project);
  return { holder: claim?.id, ...searchable({ tags, ids: claim ? [claim.id] : [], texts }) };
}

function drawSquare(node, gpu) {
  const square = drawGpu(gpu);
  // All the words must fit one holder, and not each another of those who share the GPU.
  const find = () => (gpu.claims ?? [null]).map((claim) => findable(node, gpu, claim));
  subjects.set(square, { node, gpu, find });
  return square;
}

// The box itself stays, and so keeps the focus.
function fillNode(box, node) {
  if (subjects.get(box)?.node.stamp === node.stamp) return;
  const models = [...new Set(node.gpus.map(modelOf))].join(", ") || "no GPUs";
  const [name, state] = [element("b", "", userName(node.name)), stateOf(node)];
  const claimed = node.gpus.filter((gpu) => claimsOf(gpu).length).length;
  const tally = node.gpus.length && `${claimed} of ${plural(node.gpus.length, "GPU")} claimed`;
  box.className = `node ${node.states.join(" ")}`;
  box.ariaLabel = visible(listed(node.name, state, models, tally));
  box.replaceChildren(
    element("span", "label", name, element("span", "", state || models)),
    element("span", "gpus", ...node.gpus.map((gpu) => drawSquare(node, gpu))),
  );
  subjects.set(box, { node, find: () => [findable(node)] });
}

const newPool = () => element("div", "pool", element("h3"), element("div", "nodes"));

function fillPool({ children: [heading, boxes] }, [name, nodes]) {
  setText(heading, listed(name, plural(nodes.length, "node")));
  sync(boxes, nodes, (node) => node.name, () => element("button"), fillNode);
}

export function showMap(nodes) {
  const ordered = nodes.toSorted((a, b) => naturally(a.pool, b.pool) || naturally(a.name, b.name));
  sync(byId("map"), Map.groupBy(ordered, (node) => node.pool), ([name]) => name, newPool, fillPool);
}

// Dims the GPUs that do not match, and returns how many do.
function filterNode(box, fits) {
  const squares = [...box.lastChild.children];
  const verdicts = squares.map(fits);
  const found = verdicts.filter(Boolean).length;
  box.toggleAttribute("hidden", !found && !fits(box));
  if (found) squares.forEach((square, at) => square.classList.toggle("dim", !verdicts[at]));
  return found;
}

// `holders` is what `fittingHolders` gave. Returns how many nodes are left.
export function filterMap(query, holders, { nodes, nodeCount }) {
  const fitsWords = matcher(mapWords(query));
  const matches = (thing) => fitsWords(thing) && (!holders || holders.has(thing.holder));
  // What can be found of each is worked out only once there is a filter.
  const fits = (drawn) => {
    const subject = subjects.get(drawn);
    return !query || (subject.found ??= subject.find()).some(matches);
  };
  let found = 0;
  for (const pool of byId("map").children) {
    const boxes = [...pool.lastChild.children];
    for (const box of boxes) found += filterNode(box, fits);
    pool.toggleAttribute("hidden", boxes.every((box) => box.hidden));
  }
  const note = listed(
    !nodeCount && "No node has joined yet.",
    nodes.length < nodeCount && `the first ${number(nodes.length)} of ${number(nodeCount)} nodes`,
    query.trim() && `${number(found)} matching`,
  );
  setText(byId("map-note"), note);
  return byId("map").querySelectorAll(".node:not([hidden])").length;
}
