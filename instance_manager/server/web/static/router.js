// Addresses: `#/?q=…&view=…&node=…` for the fleet, `#/workloads/ID` and
// `#/usage?period=…&from=…&to=…&user=…`.

import { byId, element } from "./dom.js";

// Sends "change" whenever the address does, once the view that it names is on show.
export const addresses = new EventTarget();

export const workloadAddress = (id) => `#/workloads/${encodeURIComponent(id)}`;
export const isOnFleet = () => !byId("fleet").hidden;

export const parameters = () => new URLSearchParams(location.hash.replace(/^[^?]*/, ""));

// Empty values are left out.
export function address(path, values) {
  const given = Object.entries(values).filter(([, value]) => value);
  const query = String(new URLSearchParams(given)).replaceAll("%3A", ":");
  return query ? `#${path}?${query}` : `#${path}`;
}

// What the fleet's address says: the filter, the list, and the node whose dialog is open. `pages`
// are the tokens of the list's pages so far. They outlast a reload, but are not worth sharing.
export function place() {
  const query = isOnFleet() ? parameters() : new URLSearchParams();
  const [q, view, node] = ["q", "view", "node"].map((key) => query.get(key) ?? "");
  return { q, view, node, pages: history.state?.pages ?? [] };
}

export const fleetAddress = ({ q, view, node }) => address("/", { q, view, node });

function announce() {
  // The way back to the fleet leads to the filter and list that were left.
  if (isOnFleet()) byId("to-fleet").href = fleetAddress({ ...place(), node: "" });
  addresses.dispatchEvent(new Event("change"));
}

function move(method, changes) {
  const next = { ...place(), ...changes };
  history[method]({ pages: next.pages }, "", fleetAddress(next));
  announce();
}

// Both change part of the fleet's address. Back undoes a step, and passes over an amendment.
export const step = (changes) => move("pushState", changes);
export const amend = (changes) => move("replaceState", changes);

let visit = new AbortController();
let left = null; // The scroll position and the focus at which the user left the fleet.

function showView(show, ...captured) {
  if (isOnFleet()) left = { top: scrollY, focused: document.activeElement };
  // A new container each time, so that a late answer for the last view lands nowhere.
  const container = element("div");
  byId("view").replaceChildren(container);
  [byId("view").hidden, byId("fleet").hidden] = [false, true];
  scrollTo(0, 0);
  show(container, ...captured, visit.signal);
}

function showFleet() {
  byId("view").replaceChildren();
  [byId("view").hidden, byId("fleet").hidden] = [true, false];
  if (!left) return;
  scrollTo(0, left.top);
  left.focused.focus({ preventScroll: true });
  left = null;
}

// `routes` pairs a pattern for the path with a function of a container, what the pattern captured,
// and a signal that aborts when the user leaves. Any other path shows the fleet.
export function startRouter(routes) {
  function route() {
    visit.abort();
    visit = new AbortController();
    document.title = "gim";
    const path = location.hash.slice(1).split("?")[0];
    const [pattern, show] = routes.find(([pattern]) => pattern.test(path)) ?? [];
    if (show) showView(show, ...path.match(pattern).slice(1));
    else showFleet();
    byId("search").hidden = Boolean(show);
    byId("to-fleet").ariaCurrent = show ? null : "page";
    byId("to-usage").ariaCurrent = path === "/usage" ? "page" : null;
    announce();
    // Only now, as nothing can take the focus from a node's dialog until that has closed.
    if (show) byId("view").focus({ preventScroll: true });
  }
  history.scrollRestoration = "manual";
  // Unlike "hashchange", it also comes when only the list's page differs.
  addEventListener("popstate", route);
  route();
}
