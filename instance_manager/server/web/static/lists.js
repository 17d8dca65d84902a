// The lists of running, waiting and finished work. The server filters, orders and pages them.

import { getJson, poll } from "./api.js";
import { COLUMNS } from "./columns.js";
import { byId, setText } from "./dom.js";
import { listed, number, plural, sentence } from "./formatting.js";
import { addresses, amend, isOnFleet, place, step } from "./router.js";
import { fillTable, newTable } from "./rows.js";

const VIEWS = Object.keys(COLUMNS);
const STRETCHES = 3;
// After an answer the list rests this many times as long as it took, so that a page left open on a
// very long queue takes little of the server.
const REST = 9;
const LONGEST_REST_MS = 5000;
const EMPTY = {
  running: "Nothing is running.",
  waiting: "Nothing is waiting.",
  finished: "Nothing has finished yet.",
};
const CAUSES = {
  room: "for room",
  quota: "for a quota",
  dependency: "for other work",
  "start-time": "for a start time",
  "array-limit": "for their array's limit",
  "restart-backoff": "to restart after a failure",
  stopping: "for an attempt to stop",
  held: "held",
  other: "for other reasons",
};

const [section, previous, next] = [byId("work"), byId("previous"), byId("next")];
const tabs = [...byId("tabs").children];
const tables = Object.fromEntries(VIEWS.map((view) => [view, newTable()]));
let asked = {}; // The list, filter and pages that `request` is for.
let request = new AbortController();
let restsUntil = 0;
let nextPage = "";

function wanted() {
  const { q, view, pages } = place();
  return { q: q.trim(), view: VIEWS.includes(view) ? view : VIEWS[0], pages };
}

// The server searches only a stretch of the history at a time, so a page may be empty and not last.
async function fetchPage({ q, view, pages }, signal) {
  let reply = { rows: [], next: pages.at(-1) ?? "" };
  for (let tries = 0; tries < STRETCHES; tries++) {
    const query = new URLSearchParams({ view, q, page: reply.next });
    reply = await getJson(`workloads?${query}`, signal);
    if (reply.rows.length || !reply.next) break;
  }
  return reply;
}

function whyEmpty({ q, view, pages }, hasMore) {
  if (hasMore) return "Nothing was found so far. Next looks further back.";
  if (pages.length) return "There are no more rows.";
  return q ? `No ${view} work matches the filter.` : EMPTY[view];
}

function draw(list, { rows, total, next: token }, refusal) {
  const { view, pages } = list;
  fillTable(tables[view], COLUMNS[view], rows, (row) => row.id);
  for (const other of VIEWS) if (other !== view) tables[other].hidden = true;
  setText(byId("work-note"), refusal ?? (rows.length ? "" : whyEmpty(list, token)));
  setText(byId("range"), listed(`Page ${pages.length + 1}`, total && plural(total, "row")));
  nextPage = token;
  byId("pager").hidden = !pages.length && !token;
  // `disabled` would drop the focus.
  [previous.ariaDisabled, next.ariaDisabled] = [String(!pages.length), String(!token)];
}

// A new filter, such as `is:held`, turns to the list that has something to show for it.
async function turnToMatches(list, signal) {
  for (const view of VIEWS.filter((other) => other !== list.view)) {
    if ((await fetchPage({ ...list, view }, signal)).rows.length) return amend({ view });
  }
}

async function load(mayTurn) {
  request.abort();
  request = new AbortController();
  const [list, { signal }, began] = [asked, request, performance.now()];
  restsUntil = Infinity;
  try {
    const page = await fetchPage(list, signal);
    draw(list, page);
    if (mayTurn && !page.rows.length) await turnToMatches(list, signal);
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === undefined) throw error;
    // In an outage the page's notice says why, and the rows stay if they are the ones asked for.
    const isOutage = !error.status || error.status >= 500;
    if (!isOutage || section.ariaBusy) draw(list, { rows: [] }, sentence(error.message));
  } finally {
    const took = performance.now() - began;
    if (!signal.aborted) {
      restsUntil = began + took + Math.min(REST * took, LONGEST_REST_MS);
      section.ariaBusy = null;
    }
  }
}

function follow() {
  if (!isOnFleet()) return request.abort();
  const list = wanted();
  if (JSON.stringify(list) === JSON.stringify(asked) && !request.signal.aborted) return;
  // An address that names its list is taken at its word.
  const isNewFilter = asked.view ? list.q !== asked.q : !place().view;
  asked = list;
  for (const tab of tabs) tab.ariaPressed = String(tab.value === list.view);
  byId("causes").hidden = list.view !== "waiting" || Boolean(list.q);
  section.ariaBusy = "true";
  load(isNewFilter && Boolean(list.q));
}

export function showCauses(counts) {
  const commonest = Object.entries(counts).sort((a, b) => b[1] - a[1]);
  const told = ([cause, count]) => `${number(count)} ${CAUSES[cause] ?? cause}`;
  setText(byId("causes"), listed(...commonest.map(told)));
}

// Brings a list into view, from anywhere on the page.
export function openList(view, q = "") {
  step({ view, q, pages: [] });
  tabs.find(({ value }) => value === view).focus({ preventScroll: true });
  section.scrollIntoView();
}

function turnPage(pages) {
  step({ pages });
  section.scrollIntoView();
}

export function startLists() {
  for (const table of Object.values(tables)) table.hidden = true;
  byId("lists").append(...Object.values(tables));
  for (const tab of tabs) tab.addEventListener("click", () => step({ view: tab.value, pages: [] }));
  previous.addEventListener("click", () => {
    if (asked.pages.length) turnPage(asked.pages.slice(0, -1));
  });
  next.addEventListener("click", () => {
    if (nextPage && !section.ariaBusy) turnPage([...asked.pages, nextPage]);
  });
  addresses.addEventListener("change", follow);
  follow();
  poll(() => isOnFleet() && performance.now() >= restsUntil && load(false));
}
