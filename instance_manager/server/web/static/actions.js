// The buttons that change something. Only those that the token allows are shown.

import { getJson, me, rpc } from "./api.js";
import { element, setText, sync, userText } from "./dom.js";
import { number, plural } from "./formatting.js";
import { ask, showRefusal } from "./views/confirm.js";
import { button, control, field } from "./views/widgets.js";

const WAITING = ["queued", "held"];
const DECIDED = ["stopping", "succeeded", "failed", "cancelled"];
const NAMED_IN_A_DRAIN = 8;
const DEADLINES = [
  ["Let them finish", ""],
  ["Stop them in 24 hours", 86400],
  ["Stop them in 1 hour", 3600],
  ["Stop them in 10 minutes", 600],
  ["Stop them now", 0],
];

export const mayControl = ({ name, role }, owner) =>
  role === "admin" || (role === "user" && name === owner);

const paragraph = (...parts) => element("p", "", ...parts);
const subject = ({ kind, id, name }) => [`${kind} ${id} (`, userText(name), ")"];
const reasonInput = () => control("input", { maxLength: 200, autocomplete: "off" });

async function call(title, method, request) {
  try {
    await rpc(method, request);
  } catch (error) {
    showRefusal(title, error);
  }
}

function lostByCancel({ kind, state, members }) {
  if (kind === "array") return `All ${number(members)} members stop, unless they have finished.`;
  if (kind === "service") return "All of its replicas stop, and it takes no more requests.";
  if (WAITING.includes(state)) return "It leaves the queue, and will not run.";
  if (kind === "lease") return "Its GPUs are taken back from whoever is using them.";
  return "Its processes are stopped, and whatever they have not saved is lost.";
}

function cancel(row) {
  const owned = paragraph("It belongs to ", userText(row.owner), ". This cannot be undone.");
  const text = [paragraph(lostByCancel(row)), owned];
  ask({
    title: ["Cancel ", ...subject(row), "?"],
    describe: () => ({ text, verb: `Cancel the ${row.kind}`, stopsWork: true }),
    act: () => rpc("WorkloadService.CancelWorkload", { workload: row.id }),
  });
}

function setHeld(row, held) {
  const title = [`Could not ${held ? "hold" : "release"} `, ...subject(row)];
  call(title, "WorkloadService.UpdateWorkload", { workload: row.id, held });
}

const hold = (row) => setHeld(row, true);
const release = (row) => setHeld(row, false);

function scale(row) {
  const count = control("input", { type: "number", min: 0, required: true, value: row.replicas });
  const describe = () => {
    const fewer = count.validity.valid ? row.replicas - count.valueAsNumber : 0;
    const stops = fewer === row.replicas ? "Every replica" : plural(fewer, "replica");
    const text = [
      paragraph(`It is set to ${plural(row.replicas, "replica")}.`),
      paragraph(fewer > 0 && element("b", "", `${stops} will stop.`)),
    ];
    const verb = fewer > 0 ? `Stop ${plural(fewer, "replica")}` : "Scale";
    return { text, verb, stopsWork: fewer > 0 };
  };
  ask({
    title: ["Scale ", ...subject(row)],
    describe,
    fields: [field("Replicas", count)],
    act: () =>
      rpc("WorkloadService.ScaleWorkload", { workload: row.id, replicas: count.valueAsNumber }),
  });
}

const isClosed = ({ states }) => states.includes("cordoned") || states.includes("draining");

function cordon(node) {
  const send = { node: node.name, cordoned: !isClosed(node) };
  if (!send.cordoned) {
    return call(["Could not uncordon ", userText(node.name)], "FleetService.CordonNode", send);
  }
  const reason = reasonInput();
  const text = [paragraph("It takes no new work. What runs there carries on.")];
  ask({
    title: ["Cordon ", userText(node.name), "?"],
    describe: () => ({ text, verb: "Cordon" }),
    fields: [field("Reason (optional)", reason)],
    act: () => rpc("FleetService.CordonNode", { ...send, reason: reason.value }),
  });
}

// The map knows only of work that holds GPUs, so the server is asked.
async function listWorkOn(node, list) {
  const query = new URLSearchParams({ view: "running", q: `node:${node.name}` });
  try {
    const { rows, total } = await getJson(`workloads?${query}`);
    const item = (row) => element("li", "", ...subject(row), " of ", userText(row.owner));
    const rest = (total ?? rows.length) - NAMED_IN_A_DRAIN;
    list.replaceChildren(...rows.slice(0, NAMED_IN_A_DRAIN).map(item));
    if (rest > 0) list.append(element("li", "", `and ${number(rest)} more`));
    if (!rows.length) list.append(element("li", "quiet", "Nothing runs there now."));
  } catch (error) {
    list.replaceChildren(element("li", "bad", `What runs there is unknown: ${error.message}.`));
  }
}

function drain(node) {
  const [reason, list] = [reasonInput(), element("ul", "", element("li", "quiet", "Looking…"))];
  const deadline = element("select", "", ...DEADLINES.map((each) => new Option(...each)));
  const effect =
    "It takes no new work, and its services' replicas move elsewhere. " +
    "Jobs that are stopped go back to the queue.";
  listWorkOn(node, list);
  ask({
    title: ["Drain ", userText(node.name), "?"],
    describe: () => ({ text: [paragraph(effect), list], verb: "Drain", stopsWork: true }),
    fields: [field("Its jobs", deadline), field("Reason (optional)", reason)],
    act: () =>
      rpc("FleetService.DrainNode", {
        node: node.name,
        deadlineSeconds: deadline.value ? Number(deadline.value) : undefined,
        reason: reason.value,
      }),
  });
}

function clear({ index, uuid }) {
  call([`Could not clear GPU ${index}`], "FleetService.ClearGpu", { uuid });
}

// Each gives the label of its button for a subject, or nothing where it does not apply.
const isLive = (row) => !DECIDED.includes(row.state);
// A running array may have members of both sorts, which its view counts in `memberStates`.
const has = (row, state) => row.state === state || row.memberStates?.includes(state);
const WORKLOAD_ACTIONS = new Map([
  [hold, (row) => has(row, "queued") && "Hold"],
  [release, (row) => has(row, "held") && "Release"],
  [scale, (row) => row.kind === "service" && isLive(row) && "Scale…"],
  [cancel, (row) => isLive(row) && "Cancel…"],
]);
const NODE_ACTIONS = new Map([
  [cordon, (node) => (isClosed(node) ? "Uncordon" : "Cordon…")],
  [drain, () => "Drain…"],
]);
const GPU_ACTIONS = new Map([
  [clear, ({ states }) => states.includes("quarantined") && "Clear quarantine"],
]);

const subjects = new WeakMap();

function fill(bar, actions, about, isAllowed) {
  subjects.set(bar, about);
  const draw = ([act]) => button("", act.name, () => act(subjects.get(bar)));
  const show = (caller) => {
    const offered = [...actions].filter(([, label]) => isAllowed(caller) && label(about));
    const relabel = (made, [, label]) => setText(made, label(about));
    sync(bar, offered, ([act]) => act, draw, relabel);
  };
  // While the server does not answer, the page says so elsewhere, and no action would work.
  me().then(show, () => {});
  return bar;
}

const newBar = () => element("div", "actions");
const isAdmin = ({ role }) => role === "admin";

// Pass the element that an earlier call gave to have it brought up to date.
export const workloadActions = (row, bar = newBar()) =>
  fill(bar, WORKLOAD_ACTIONS, row, (caller) => mayControl(caller, row.owner));
export const nodeActions = (node, bar = newBar()) => fill(bar, NODE_ACTIONS, node, isAdmin);
export const gpuActions = (gpu, bar = newBar()) => fill(bar, GPU_ACTIONS, gpu, isAdmin);
