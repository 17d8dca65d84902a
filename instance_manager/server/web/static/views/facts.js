// What a workload asked for, and what a service is doing, as `gim show` gives them.

import { element } from "../dom.js";
import { listed, moment, number, plural } from "../formatting.js";
import { attemptsOf, bytes, cpus, duration, exitCode, runSeconds } from "./records.js";
import { card, link, person, setFacts } from "./widgets.js";

const pairs = (map = {}) =>
  Object.entries(map)
    .map((pair) => pair.join("="))
    .sort()
    .join(", ");
const when = (seconds) => seconds && moment(seconds);

function gpusAsked({ gpus, gpuShareMilli, gpuMemoryBytes, minGpuMemoryBytes, gpuModels }) {
  if (!gpus) return "none";
  const each = gpuShareMilli ? `${gpuShareMilli / 10}%` : bytes(gpuMemoryBytes);
  const least = minGpuMemoryBytes && `at least ${bytes(minGpuMemoryBytes)}`;
  return listed(gpus + (each && ` × ${each}`), gpuModels?.join(" or "), least);
}

function asked({ spec, arrayLimit, members }) {
  const need = spec.resources ?? {};
  const marked = (key, text) =>
    text && listed(text, spec.site?.defaulted?.includes(key) && "default");
  return {
    Program: spec.command?.[0],
    Image: spec.image,
    GPUs: gpusAsked(need),
    CPU: marked("cpus", need.cpuMilli && cpus(need.cpuMilli)),
    RAM: marked("memory", bytes(need.memoryBytes)),
    Resources: pairs(need.namedResources),
    Replicas: spec.replicas > 1 && number(spec.replicas),
    Nodes: listed(
      spec.nodes > 1 && `${spec.nodes}, each with the above`,
      spec.exclusive && "whole",
    ),
    Members: members && number(members.length),
    "At once": arrayLimit && `at most ${plural(arrayLimit, "member")}`,
    Pool: spec.pool,
    "Node labels": pairs(spec.nodeLabels),
    "Only on": spec.nodeNames?.join(", "),
    "Not on": spec.excludedNodes?.join(", "),
    "Time limit": marked("time", spec.timeLimitSeconds && duration(spec.timeLimitSeconds)),
    "Not before": when(spec.startAt),
    After: spec.dependencies?.map((each) => each.workload).join(", "),
    Retries: spec.retries && number(spec.retries),
    Priority: listed(String(spec.priority ?? 0), spec.preemptible && "preemptible"),
    Labels: pairs(spec.labels),
  };
}

function callers({ spec, owner, ownerIsAdmin }) {
  if (spec.public) return "anyone, with no token";
  return [...new Set([...(ownerIsAdmin ? [] : [owner]), ...(spec.callers ?? []), "admins"])].join(
    ", ",
  );
}

function requests({ reportingGateways, silentGateways, inFlight = 0, waiting = 0 } = {}) {
  if (!reportingGateways) return "unknown, as no gateway is reporting";
  const rest = silentGateways ? `, not counting ${plural(silentGateways, "silent gateway")}` : "";
  return `${number(inFlight)} in flight and ${number(waiting)} waiting${rest}`;
}

function policy({ min = 0, max, target, idleAfterSeconds }) {
  const idle = !min && idleAfterSeconds ? `; 0 after ${duration(idleAfterSeconds)} with none` : "";
  return `${min} to ${max} replicas, each for ${plural(target, "request")}${idle}`;
}

function serving(workload, now) {
  const { spec, traffic, lastScaling: change } = workload;
  if (spec.kind !== "SERVICE" || workload.finishedAt) return {};
  return {
    Ready: `${workload.readyReplicas ?? 0} of ${plural(spec.replicas, "replica")}`,
    Address: traffic?.urls?.join("\n"),
    Requests: (spec.port || spec.readiness) && requests(traffic),
    Models: spec.serves?.join(", "),
    Callers: (traffic || spec.serves || spec.callers || spec.public) && callers(workload),
    Autoscaling: spec.autoscale && policy(spec.autoscale),
    "Last scaled":
      change?.at &&
      `from ${change.previousReplicas ?? 0} to ${spec.replicas}, ` +
        `${duration(now - change.at)} ago: ${change.reason}`,
    Revision: workload.revision && number(workload.revision),
  };
}

export function headline(workload, now) {
  const latest = new Map(attemptsOf(workload).map((each) => [each.index, each]));
  const total = (each) =>
    (each.earlierRunSeconds ?? 0) + runSeconds(each, workload.finishedAt ?? now);
  const ran = Math.max(0, ...[...latest.values()].map(total));
  return {
    Owner: person(workload.owner),
    Project: workload.spec.project,
    "Member of array": workload.arrayId && link(workload.arrayId),
    Submitted: when(workload.submittedAt),
    Finished: when(workload.finishedAt),
    "Run time": workload.spec.kind !== "SERVICE" && ran && duration(ran),
    "Exit code": "exitCode" in workload && exitCode(workload.exitCode),
  };
}

function factsPanel(title, name, factsOf) {
  const list = element("dl", "facts");
  const node = card(title, name, [], list);
  function show(workload, now) {
    setFacts(list, factsOf(workload, now));
    node.hidden = !list.children.length;
  }
  return { node, show };
}

export const requestPanel = () => factsPanel("What it asked for", "request", asked);
export const servicePanel = () => factsPanel("Service", "service", serving);
