// The tables of where a workload runs, and of its attempts, as `gim show` gives them.

import { element, setText } from "../dom.js";
import { moment, plural } from "../formatting.js";
import { attemptsOf, duration, exitCode, gpusHeld, runSeconds } from "./records.js";
import { card, pagedTable } from "./widgets.js";

const STOP_CAUSES = {
  CANCELLED: "cancelled",
  FAILURE: "stopped, as its job failed",
  SCALED_DOWN: "scaled down",
  REPLACED: "replaced",
  NODE_LOST: "its node was lost",
  EVICTED: "its node was drained or removed",
  PREEMPTED: "preempted",
};

function partState({ replica, part }) {
  if (part.state === "ENDED")
    return "code" in part.exit ? `exit ${exitCode(part.exit.code)}` : "ended";
  if (replica.stopCause) {
    const cause = replica.stopCause.toLowerCase().replace("_", " ");
    return `${replica.drainDeadline ? "finishing requests" : "stopping"} (${cause})`;
  }
  if (!part.state) return "starting";
  return part.ready ? "running" : "not ready";
}

function note({ workload, replica, part }) {
  const { layers } = workload.spec;
  return (
    part.exit?.reason ||
    part.detail ||
    (part.overClaim && "over its claim of GPU memory") ||
    (replica.revision !== workload.revision && `runs revision ${replica.revision ?? 0}`) ||
    (replica.gpuLayers < layers && `${replica.gpuLayers} of ${layers} layers on GPUs`)
  );
}

function place({ workload: { spec }, replica: { index = 0 }, rank }) {
  if (spec.nodes > 1) return `${index}.${rank}`;
  return (spec.replicas > 1 || spec.kind === "SERVICE") && `${index}`;
}

const REPLICA_COLUMNS = [
  ["Replica", place],
  ["Node", ({ part }) => part.node],
  ["State", partState],
  ["GPUs", ({ part }) => gpusHeld(part.claim)],
  ["Port", ({ workload, part }) => workload.spec.kind === "SERVICE" && part.ports?.[0].toString()],
  ["Note", note, "words"],
];

export function replicasPanel() {
  const list = pagedTable(REPLICA_COLUMNS, ({ replica, rank }) => `${replica.attemptId}/${rank}`);
  const node = card("Replicas", "replicas", [], list.node);
  function show(workload) {
    const rows = (workload.replicas ?? [])
      .toSorted((a, b) => (a.index ?? 0) - (b.index ?? 0))
      .flatMap((replica) => replica.parts.map((part, rank) => ({ workload, replica, part, rank })));
    list.show(rows);
    setText(node.querySelector("h3"), rows.some(place) ? "Replicas" : "Where it runs");
    node.hidden = !rows.length;
  }
  return { node, show };
}

function whyItEnded({ exit, stopCause, failedPart, parts, requeuedBy }, spec) {
  const hasPart = failedPart !== undefined;
  // An earlier release did not record which part failed.
  const hasFailed = hasPart || (stopCause === "FAILURE" && spec.replicas === 1);
  if (stopCause === "REQUEUED") return `requeued by ${requeuedBy}`;
  if (stopCause && !hasFailed) return STOP_CAUSES[stopCause] ?? "stopped";
  if (!exit) return "";
  if (!stopCause) return spec.kind ? "ended" : "succeeded";
  const part = hasPart && parts.length > 1 ? `part ${failedPart}: ` : "";
  return part + (exit.reason || `exited with code ${exitCode(exit.code ?? 0)}`);
}

function attemptRow(attempt, workload, now) {
  const { parts, lostAt } = attempt;
  const starts = parts.map((part) => part.startedAt).filter(Boolean);
  const isOver = parts.every((part) => part.state === "ENDED");
  const end = lostAt || (isOver && Math.max(...parts.map((part) => part.exit?.at ?? 0)));
  return {
    ...attempt,
    nodes: parts[0].node + (parts.length > 1 ? ` and ${parts.length - 1} more` : ""),
    started: starts.length && moment(Math.min(...starts)),
    ended: end && moment(end),
    ran: starts.length && duration(runSeconds(attempt, workload.finishedAt ?? now)),
    why: whyItEnded(attempt, workload.spec),
  };
}

export function attemptsPanel() {
  let hasReplicas = false;
  const columns = [
    ["Replica", (row) => hasReplicas && `${row.index}`],
    ["Attempt", (row) => `${row.number}`],
    ["Node", (row) => row.nodes],
    ["Started", (row) => row.started],
    ["Ended", (row) => row.ended],
    ["Ran", (row) => row.ran],
    ["Why it ended", (row) => row.why, "words"],
  ];
  const [list, older] = [pagedTable(columns, (row) => row.attemptId), element("p", "quiet")];
  const node = card("Attempts", "attempts", [], list.node, older);
  function show(workload, now) {
    const attempts = attemptsOf(workload);
    hasReplicas = attempts.some((each) => each.index);
    const latestFirst = attempts.toSorted((a, b) => b.placedAt - a.placedAt || a.index - b.index);
    list.show(latestFirst.map((each) => attemptRow(each, workload, now)));
    const counts = new Map(attempts.map((each) => [each.index, each.number]));
    const unlisted = [...counts.values()].reduce((a, b) => a + b, 0) - attempts.length;
    setText(older, unlisted > 0 ? `Not listed: ${plural(unlisted, "older attempt")}.` : "");
    node.hidden = !attempts.some((each) => each.restarts || each.lostAt || each.exit);
  }
  return { node, show };
}
