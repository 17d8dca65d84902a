// The view of one workload, at `#/workloads/ID`.

import { workloadActions } from "./actions.js";
import { poll, rpc, serverNow } from "./api.js";
import { element, setText, userText, visible } from "./dom.js";
import { moment, sentence } from "./formatting.js";
import { attemptsPanel, replicasPanel } from "./views/attempts.js";
import { explanationPanel } from "./views/explanation.js";
import { headline, requestPanel, servicePanel } from "./views/facts.js";
import { logPanel } from "./views/log.js";
import { membersPanel } from "./views/members.js";
import { readingsPanel } from "./views/readings.js";
import { duration, kindOf, stateOf, titleOf } from "./views/records.js";
import { control, setFacts, setValues, status } from "./views/widgets.js";

// The server reads every member to answer for an array, so a large one is asked for less often.
const MEMBERS_A_SECOND = 1000;
const FINISHED_SECONDS = 10;

const rowOf = (workload) => ({
  id: workload.id,
  name: titleOf(workload),
  owner: workload.owner,
  kind: kindOf(workload),
  state: stateOf(workload),
  replicas: workload.spec.replicas ?? 0,
  members: workload.members?.length,
  memberStates: Object.keys(workload.memberStates ?? {}),
});

function idleWarning({ gpusIdleSince: since }, now) {
  if (!since) return "";
  return `Its GPUs have been idle for ${duration(now - since)}, since ${moment(since)}.`;
}

function summaryPanel() {
  const [kind, name, state] = [element("p", "quiet kind"), element("h2"), element("span")];
  const [actions, reason] = [element("div", "actions"), element("p", "reason")];
  const [idle, facts] = [element("p", "flag"), element("dl", "headline")];
  const title = element("div", "", kind, element("div", "name", name, state));
  const node = element("section", "card overview", element("div", "title-bar", title, actions));
  node.append(reason, idle, facts);
  state.role = "status";
  function show(workload, now) {
    const row = rowOf(workload);
    document.title = `${row.id} ${visible(row.name)} · ${row.state} · gim`;
    setText(kind, `${row.kind} ${row.id}`);
    setValues(name, [row.name]);
    setValues(state, [status(row.state)]);
    setValues(reason, [workload.reason]);
    setText(idle, idleWarning(workload, now));
    setFacts(facts, headline(workload, now));
    workloadActions(row, actions);
  }
  return { node, show };
}

function absence(id, error) {
  const explanation =
    error.status === 404
      ? ["There is no workload “", userText(id), "”. If it finished long ago, its record is gone."]
      : [userText(sentence(error.message))];
  const heading = error.status === 404 ? "No such workload" : "This workload cannot be shown";
  return element(
    "section",
    "card absent",
    element("h2", "", heading),
    control("p", { role: "alert" }, ...explanation),
    control("a", { href: "#/" }, "Back to the fleet"),
  );
}

export function showWorkload(container, id, signal) {
  const [summary, log] = [summaryPanel(), logPanel(signal)];
  const main = [explanationPanel(signal), membersPanel(signal), readingsPanel(signal), log];
  main.push(replicasPanel(), attemptsPanel());
  const side = [servicePanel(), requestPanel()];
  const column = (className, panels) =>
    element("div", className, ...panels.map(({ node }) => node));
  const view = element("div", "workload", summary.node, column("main", main), column("side", side));
  let [dueAt, failure] = [0, ""];
  container.replaceChildren(element("p", "quiet", "Loading…"));

  async function load() {
    try {
      const workload = await rpc("WorkloadService.GetWorkload", { workload: id }, signal);
      if (failure) log.reconnect();
      failure = "";
      id = workload.id; // A name also works, but may come to mean another workload.
      return workload;
    } catch (error) {
      // In an outage the last answer stays, and the page's header says that it is not live.
      const isShown = error.status === 404 || !view.isConnected;
      if (isShown && failure !== error.message) container.replaceChildren(absence(id, error));
      failure = error.message;
      throw error;
    }
  }

  poll(async () => {
    if (serverNow() < dueAt) return;
    const workload = await load();
    const now = serverNow();
    if (!view.isConnected) container.replaceChildren(view);
    await Promise.all([summary, ...main, ...side].map((panel) => panel.show(workload, now)));
    const members = workload.members?.length ?? 0;
    dueAt = now + (workload.finishedAt ? FINISHED_SECONDS : members / MEMBERS_A_SECOND);
  }, signal);
}
