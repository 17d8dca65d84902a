// Starting the page.

import { getChanged, poll, serverNow } from "./api.js";
import { byId, setText } from "./dom.js";
import { moment, sentence } from "./formatting.js";
import { show, warning } from "./page.js";
import { startRouter } from "./router.js";
import { signIn, signOut } from "./session.js";
import { showUsage } from "./usage.js";
import { showWorkload } from "./workload.js";

const ROUTES = [
  [/^\/workloads\/(\w+)$/, showWorkload],
  [/^\/usage$/, showUsage],
];

let tag = "";
let heardAt = 0;

function report(isLive, notice) {
  setText(byId("pulse"), isLive ? "Live" : "Not live");
  document.body.classList.toggle("stale", !isLive);
  const since = !isLive && heardAt ? ` What is shown is from ${moment(heardAt)}.` : "";
  setText(byId("notice"), notice + since);
  byId("notice").hidden = !notice;
}

async function refresh() {
  try {
    const changed = await getChanged("overview", tag);
    heardAt = Date.now() / 1000;
    show(changed?.value, serverNow());
    tag = changed?.tag ?? tag;
    report(true, warning());
  } catch (error) {
    if (error.status === undefined) throw error;
    if (error.status === 403) signOut(error.message);
    report(false, sentence(error.message));
  }
}

await signIn();
byId("controls").hidden = false;
byId("sign-out").addEventListener("click", () => signOut(""));
startRouter(ROUTES);
poll(refresh);
