// The tables of pools, instances and events, which come with the overview.

import { serverNow } from "./api.js";
import { byId, element, link, setText, userName, userText } from "./dom.js";
import { matcher, searchable } from "./filter.js";
import { age, listed, moment, number } from "./formatting.js";
import { fleetAddress, place, workloadAddress } from "./router.js";
import { fillTable, newTable } from "./rows.js";

function subjectOf({ kind, name, title }) {
  if (kind === "node") return link(fleetAddress({ ...place(), node: name }), userName(name));
  if (kind !== "workload") return userName(name);
  return link(workloadAddress(name), ...(title ? [userName(title), ` (${name})`] : [name]));
}

function happening(event) {
  const { kind, action, reason } = event;
  return [`${kind} `, subjectOf(event), ": ", userText(action), reason && " · ", userText(reason)];
}

// `found` says what the filter can find of a row.
const TABLES = {
  pools: {
    title: "Pools",
    empty: "There are no pools yet.",
    rest: "gim pools",
    key: (row) => row.name,
    found: ({ name, provider, gpus, error }) => ({
      tags: [`pool:${name}`],
      texts: [name, provider, gpus, error],
    }),
    columns: [
      ["Name", (row) => userName(row.name), "title"],
      ["Provider", (row) => row.provider || "none (fixed)", "labelled"],
      ["GPUs", (row) => row.gpus, "labelled claim"],
      ["Size", (row) => (row.max ? `${row.min} to ${row.max}` : ""), "labelled figure"],
      ["Starting", (row) => number(row.starting), "labelled figure"],
      ["Running", (row) => number(row.running), "labelled figure"],
      ["Leaving", (row) => number(row.leaving), "labelled figure"],
      ["Cost/h", (row) => (row.cost ? row.cost.toFixed(2) : ""), "labelled figure"],
      ["Error", (row) => row.error, "reason bad"],
    ],
  },
  instances: {
    title: "Instances",
    empty: "There are no instances yet.",
    rest: "gim instances",
    key: (row) => row.id,
    found: ({ id, node, pool, status, reason }) => ({
      tags: [`pool:${pool}`, `node:${node}`, `is:${status.replaceAll(" ", "-")}`],
      texts: [id, node, pool, status, reason],
    }),
    columns: [
      ["Node", (row) => [userName(row.node), element("span", "aside", row.id)], "names"],
      ["Pool", (row) => userText(row.pool), "labelled"],
      ["Status", (row) => row.status, "labelled"],
      ["For", (row) => (row.since ? age(serverNow() - row.since) : ""), "labelled figure"],
      ["Why", (row) => row.reason, "reason"],
    ],
  },
  events: {
    title: "Recent events",
    empty: "Nothing has happened yet.",
    key: ({ at, kind, name, action }) => listed(at, kind, name, action),
    found: ({ actor, kind, name, title, action, reason }) => ({
      tags: [`owner:${actor}`, `${kind}:${name}`],
      ids: kind === "workload" ? [name] : [],
      texts: [actor, kind, name, title, action, reason],
    }),
    columns: [
      ["When", (row) => moment(row.at), "quiet"],
      ["Who", (row) => userName(row.actor), "actor"],
      ["What", happening, "reason"],
    ],
  },
};

function showTable(id, { rows, total }, matches) {
  const [section, { columns, key, found, empty, rest }] = [byId(id), TABLES[id]];
  const shown = rows.filter((row) => matches(searchable(found(row))));
  fillTable(section.querySelector("table"), columns, shown, key);
  const isCut = rows.length < total;
  const footnote = listed(
    !shown.length && (rows.length ? "No row matches the filter." : empty),
    isCut && `The page holds ${rows.length} of ${number(total)} rows; “${rest}” lists all.`,
  );
  setText(section.lastChild, footnote);
}

export function showTables(overview, query) {
  for (const id of Object.keys(TABLES)) showTable(id, overview[id], matcher(query));
}

for (const [id, { title }] of Object.entries(TABLES)) {
  byId(id).append(
    element("div", "heading", element("h2", "", title)),
    element("div", "scroll", newTable()),
    element("p", "quiet"),
  );
}
