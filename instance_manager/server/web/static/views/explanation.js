// Why a workload waits, and for whom, as `gim why` gives it.

import { rpc } from "../api.js";
import { element, userText } from "../dom.js";
import { moment, number } from "../formatting.js";
import { duration, stateOf } from "./records.js";
import { card, link, person, setFacts, setValues, table } from "./widgets.js";

// The server runs its scheduler for each answer.
const REFRESH_SECONDS = 5;
const COLUMNS = [
  ["ID", (other) => link(other.id)],
  ["Name", (other) => other.name, "words"],
  ["Owner", (other) => person(other.owner)],
  ["GPUs", (other) => `${other.gpus ?? 0}`, "figure"],
  ["Ends by", (other) => other.endsBy && moment(other.endsBy)],
];

function lacksReplicas(workload) {
  const { outcome, members, replicas = [], spec } = workload;
  if (members) return ["queued", "held"].includes(stateOf(workload));
  if (["queued", "held", "degraded"].includes(stateOf(workload))) return true;
  return !outcome && spec.kind === "SERVICE" && replicas.length < spec.replicas;
}

function outlook({ position, estimatedStart, smallerGpus, smallerNodes, workload }, now) {
  const later = position > 1 ? ", or later if those ahead take the room" : "";
  const nodes = workload.spec.nodes > 1 ? ` --nodes ${smallerNodes}` : "";
  const start =
    estimatedStart && `by ${moment(estimatedStart)} (in ${duration(estimatedStart - now)})${later}`;
  return {
    "Place in the queue": position && `number ${number(position)}`,
    "Expected start": start || (position && "not known yet"),
    "Would start now": smallerGpus && `with --gpus ${smallerGpus}${nodes}`,
  };
}

function others(title) {
  const list = table(COLUMNS, (other) => other.id);
  const node = element("div", "others", element("h4", "", title), list.node);
  function show(rows = []) {
    list.show(rows);
    node.hidden = !rows.length;
  }
  show();
  return { node, show };
}

export function explanationPanel(signal) {
  const [causes, facts] = [element("div", "causes"), element("dl", "facts")];
  const [holders, ahead] = [others("In the way"), others("Ahead in the queue")];
  const node = card("Why it waits", "why", [], causes, facts, holders.node, ahead.node);
  let asked = { at: 0, state: "" };
  node.hidden = true;
  async function show(workload, now) {
    if (!lacksReplicas(workload)) return void (node.hidden = true);
    if (asked.state === workload.state && now - asked.at < REFRESH_SECONDS) return;
    asked = { at: now, state: workload.state };
    const reply = await rpc("QueueService.Explain", { workload: workload.id }, signal);
    const draw = (cause) => element("p", "", userText(cause));
    setValues(causes, reply.causes ?? [], draw);
    setFacts(facts, outlook(reply, now));
    holders.show(reply.holders);
    ahead.show(reply.ahead);
    node.hidden = !reply.causes && !reply.position;
  }
  return { node, show };
}
