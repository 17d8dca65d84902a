// The view of what was held and used in a period.

import { rpc } from "./api.js";
import { element } from "./dom.js";
import { number } from "./formatting.js";

export async function showUsage(container, signal) {
  const { gpus = [] } = await rpc("QueueService.GetUsageReport", {}, signal);
  const hours = gpus.reduce((sum, row) => sum + (row.heldGpuSeconds ?? 0), 0) / 3600;
  const total = element("p", "", `${number(hours)} GPU-hours held`);
  container.replaceChildren(element("section", "card", element("h2", "", "Usage"), total));
}
