// The view of one workload.

import { poll, rpc } from "./api.js";
import { element, setText } from "./dom.js";
import { listed } from "./formatting.js";

export function showWorkload(container, id, signal) {
  const status = element("p");
  container.replaceChildren(element("section", "card", element("h2", "", `Workload ${id}`), status));
  poll(async () => {
    const found = await rpc("WorkloadService.GetWorkload", { workload: id }, signal);
    setText(status, listed((found.state ?? "queued").toLowerCase(), found.reason));
  }, signal);
}
