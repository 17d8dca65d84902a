// The columns of the lists of running, waiting and finished work.

import { serverNow } from "./api.js";
import { badge, element, link, userName, userText } from "./dom.js";
import { age, minute, number, size } from "./formatting.js";
import { named } from "./owners.js";
import { workloadAddress } from "./router.js";

const NAMED_NODES = 2;

const since = (then) => (then ? age(serverNow() - then) : "");
const aside = (text) => element("span", "aside", text);

// A row that stands for several members of an array leads to the array.
const addressOf = (row) => workloadAddress(row.more ? row.arrayId : row.id);

// Such as "2 × 8 H100", or "1 × 20 GiB" for a share of a GPU.
function gpus({ gpus, gpuBytes, models, parts }) {
  if (!gpus) return element("span", "quiet", "none");
  const amount = [parts > 1 && number(parts), String(gpus), gpuBytes && size(gpuBytes)];
  const counted = element("span", "unbroken", amount.filter(Boolean).join(" × "));
  return models.length ? [counted, " ", userText(models.join(" or "))] : counted;
}

function state(row) {
  const isLiveService = row.kind === "service" && !row.finishedAt;
  return [
    badge(row.state),
    row.idleSince && badge("flagged", `GPUs idle ${since(row.idleSince)}`),
    isLiveService && aside(`${number(row.readyReplicas)} of ${number(row.replicas)} ready`),
    row.finishedAt && row.exitCode && aside(`exit code ${row.exitCode}`),
  ];
}

// An array's row has only its first member's nodes.
function nodes({ nodes, more }) {
  const isPartial = nodes.length > (more ? 0 : NAMED_NODES);
  return [userName(nodes.slice(0, NAMED_NODES).join(", ")), isPartial && ", …"];
}

function whyWaiting({ reason, cause, notBefore }) {
  const wait = notBefore - serverNow();
  const start = wait > 0 && `Starts no sooner than ${minute(notBefore)}, in ${age(wait)}`;
  // For a start time the reason says the same, in the server's time zone.
  return start && cause === "start-time" ? start : [userText(reason), start && aside(start)];
}

const IDENTITY = [
  ["ID", (row) => [row.id, row.more && aside(`and ${number(row.more)} more`)], "id"],
  ["Name", (row) => link(addressOf(row), userName(row.name || row.kind)), "title"],
  ["Owner", (row) => named(row.owner), "person"],
  ["State", state, "state"],
  ["GPUs", gpus, "labelled claim"],
];

export const COLUMNS = {
  running: [
    ...IDENTITY,
    ["Nodes", nodes, "labelled names"],
    ["For", (row) => since(row.startedAt), "labelled figure"],
  ],
  waiting: [
    ["Place", (row) => row.position && number(row.position), "labelled figure"],
    ...IDENTITY,
    ["Priority", (row) => String(row.priority), "labelled figure"],
    ["Age", (row) => since(row.submittedAt), "labelled figure"],
    ["Why it waits", whyWaiting, "reason"],
  ],
  finished: [
    ...IDENTITY,
    ["Ran for", (row) => row.startedAt && age(row.finishedAt - row.startedAt), "labelled figure"],
    ["Ended", (row) => minute(row.finishedAt), "labelled"],
    ["Why it ended", (row) => row.reason && userText(row.reason), "reason"],
  ],
};
