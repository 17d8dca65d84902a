// An array's members, which the server filters and pages.

import { getJson, serverNow } from "../api.js";
import { element, setText } from "../dom.js";
import { number } from "../formatting.js";
import { duration, exitCode } from "./records.js";
import { card, choice, link, pager, status, table } from "./widgets.js";

const VIEWS = {
  running: ["starting", "running", "stopping"],
  waiting: ["queued", "held"],
  finished: ["succeeded", "failed", "cancelled"],
};
const ran = ({ startedAt, finishedAt }) =>
  startedAt && duration((finishedAt || serverNow()) - startedAt);
const COLUMNS = [
  ["ID", (row) => link(row.id)],
  ["State", (row) => status(row.state)],
  ["Node", (row) => row.nodes?.join(", ")],
  ["Ran", ran],
  ["Exit code", (row) => Number.isInteger(row.exitCode) && exitCode(row.exitCode)],
  ["Reason", (row) => row.reason, "words"],
];

export function membersPanel(signal) {
  // `tokens` leads from the first page to the one that is shown.
  let [id, tokens, next, latest] = ["", [""], "", 0];
  const [list, note] = [table(COLUMNS, (row) => row.id), element("p", "quiet")];
  const view = choice(Object.keys(VIEWS), () => go([""]));
  const pages = pager((by) => {
    if (by > 0 && next) go([...tokens, next]);
    if (by < 0 && tokens.length > 1) go(tokens.slice(0, -1));
  });
  const node = card("Members", "members", [view.node], list.node, note, pages.node);

  function go(to) {
    [tokens, next] = [to, ""];
    load().catch(() => {}); // The next poll tries again.
  }

  async function load() {
    const mine = ++latest;
    const query = new URLSearchParams({ view: view.value(), array: id, page: tokens.at(-1) });
    const reply = await getJson(`workloads?${query}`, signal);
    if (mine !== latest) return;
    const isFirst = tokens.length === 1;
    next = reply.next;
    list.show(reply.rows);
    setText(
      note,
      reply.rows.length ? "" : `No ${isFirst ? "" : "further "}member is ${view.value()}.`,
    );
    pages.show(`Page ${tokens.length}`, !isFirst, Boolean(next));
  }

  async function show(workload) {
    node.hidden = !workload.members;
    if (node.hidden) return;
    const counts = workload.memberStates;
    const count = (name) => VIEWS[name].reduce((sum, state) => sum + (counts[state] ?? 0), 0);
    for (const tab of view.node.children) setText(tab, `${number(count(tab.value))} ${tab.value}`);
    if (!id) view.set(Object.keys(VIEWS).find(count));
    id = workload.id;
    await load();
  }
  return { node, show };
}
