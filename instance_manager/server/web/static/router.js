// Which view the address names: `#/?q=…&view=…`, `#/workloads/ID` or `#/usage`.

import { byId, element } from "./dom.js";

export const workloadAddress = (id) => `#/workloads/${encodeURIComponent(id)}`;

// `routes` pairs a pattern for the path with a function of a container, what the pattern captured,
// and a signal that aborts when the user leaves. Any other path shows the fleet.
export function startRouter(routes) {
  let visit = new AbortController();
  function route() {
    visit.abort();
    visit = new AbortController();
    const path = location.hash.slice(1).split("?")[0];
    const [pattern, show] = routes.find(([pattern]) => pattern.test(path)) ?? [];
    // A new container each time, so that a late answer for the last view lands nowhere.
    const container = element("div");
    byId("view").replaceChildren(container);
    byId("view").hidden = !show;
    byId("fleet").hidden = Boolean(show);
    show?.(container, ...path.match(pattern).slice(1), visit.signal);
  }
  addEventListener("hashchange", route);
  route();
}
