// Starting the page, and asking the server for news of the fleet.

import { getChanged, me, poll } from "./api.js";
import { byId, redraw, setText, userText } from "./dom.js";
import { startLists } from "./lists.js";
import { showOverview } from "./page.js";
import { reportFailure, reportSuccess, startPulse } from "./pulse.js";
import { startRouter } from "./router.js";
import { offerOwnWork } from "./search.js";
import { signIn, signOut } from "./session.js";
import { showUsage } from "./usage.js";
import { showWorkload } from "./workload.js";

const ROUTES = [
  [/^\/workloads\/([^/]+)$/, showWorkload],
  [/^\/usage$/, showUsage],
];

let latest = { tag: "" };

function warning({ paused, configRefused }) {
  if (paused) return "The store was restored: no machine starts or ends until `gim resume`.";
  return configRefused ? "The config file's last edit was refused; `gim pools` says why." : "";
}

async function refresh() {
  try {
    const caller = await me();
    redraw(byId("caller"), userText(caller.name));
    offerOwnWork(caller);
    latest = (await getChanged("overview", latest.tag)) ?? latest;
  } catch (error) {
    if (error.status === 403) signOut(error.message);
    return reportFailure(error.message);
  }
  setText(byId("cluster"), `cluster ${latest.value.cluster}`);
  showOverview(latest.value);
  reportSuccess(warning(latest.value));
}

await signIn();
document.body.classList.add("signed-in");
byId("sign-out").addEventListener("click", () => signOut(""));
startRouter(ROUTES);
startPulse();
startLists();
poll(refresh);
