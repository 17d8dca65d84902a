// Whether what is shown is live, and the notice that says why not.

import { NO_ANSWER, getJson, server } from "./api.js";
import { byId, setText } from "./dom.js";
import { moment, sentence } from "./formatting.js";

// A large fleet's overview may take seconds, so a slow answer proves nothing. After a short silence
// the page asks something cheap, and only a server that does not answer that either is given up.
// Silence is counted in ticks, so that time which this tab spends drawing or asleep is left out.
const TICK_MS = 500;
const TICKS_TO_PROBE = 3;
const TICKS_TO_GIVE_UP = 8;

let silentTicks = 0;
let isProbing = false;
let [failure, warning, shownAt] = ["", "", 0];

function show() {
  const trouble = silentTicks >= TICKS_TO_GIVE_UP ? NO_ANSWER : failure;
  const since = shownAt ? ` What is shown is from ${moment(shownAt)}.` : "";
  setText(byId("pulse"), trouble ? "Not live" : shownAt ? "Live" : "");
  document.body.classList.toggle("stale", Boolean(trouble));
  setText(byId("notice"), trouble ? `${sentence(trouble)}${since} Trying again…` : warning);
}

export function reportSuccess(newWarning) {
  [failure, warning, shownAt] = ["", newWarning, Date.now() / 1000];
  show();
}

export function reportFailure(message) {
  failure = message;
  show();
}

async function tick() {
  if (document.hidden) return;
  silentTicks += 1;
  show();
  if (silentTicks < TICKS_TO_PROBE || isProbing) return;
  isProbing = true;
  await getJson("whoami").catch(() => {}); // Even a refusal is an answer.
  isProbing = false;
}

export function startPulse() {
  server.addEventListener("answer", () => (silentTicks = 0));
  setInterval(tick, TICK_MS);
}
