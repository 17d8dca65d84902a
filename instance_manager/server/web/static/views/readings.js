// What one part of a workload holds and uses: the server's recent readings, or else the summary
// that was stored when the part ended.

import { rpc } from "../api.js";
import { element, setText } from "../dom.js";
import { listed } from "../formatting.js";
import { MEASURES, measureTile } from "./measures.js";
import { attemptsOf, duration } from "./records.js";
import { card, control, field, setOptions } from "./widgets.js";

const REFRESH_SECONDS = 3;
const PAGE_SIZE = 16;

const keyOf = ({ attemptId, rank = 0 }) => `${attemptId}/${rank}`;

// In the form of PartReadings. Those that run come first, and then the latest.
function partsOf(workload) {
  const attempts = attemptsOf(workload);
  const [hasReplicas, hasRetries] = ["index", "restarts"].map((key) =>
    attempts.some((a) => a[key]),
  );
  const describe = ({ attemptId, index, number, parts }, { node, claim, usage, state }, rank) => ({
    attemptId,
    rank,
    claim,
    summary: usage,
    ended: state === "ENDED",
    hasGpus: Boolean(claim ? claim.gpus : workload.spec.resources?.gpus),
    label: listed(
      hasReplicas && `replica ${index}`,
      parts.length > 1 && `part ${rank}`,
      hasRetries && `attempt ${number}`,
      node,
    ),
  });
  return attempts
    .sort((a, b) => Boolean(a.exit) - Boolean(b.exit) || a.index - b.index || b.number - a.number)
    .flatMap((attempt) =>
      attempt.parts.map((part, rank) => part.startedAt && describe(attempt, part, rank)),
    )
    .filter(Boolean);
}

function footnote({ summary, readings, ended }) {
  const sampled = summary?.sampledSeconds;
  if (!sampled && !readings)
    return ended ? "Its use was not measured." : "Its node has sent no readings yet.";
  if (!sampled) return "";
  return `${readings ? "Means and peaks cover" : "This summary covers"} ${duration(sampled)} of its run.`;
}

export function readingsPanel(signal) {
  const [choice, note] = [control("select", { name: "readings" }), element("p", "quiet")];
  const tiles = MEASURES.map((measure) => measureTile(measure, signal));
  const grid = element("div", "measures", ...tiles.map((tile) => tile.node));
  const node = card(
    "Held and used",
    "readings",
    [element("div", "tools", field("Showing", choice))],
    grid,
    note,
  );
  // What the server last said of the part `key`, and on which page of its listing.
  let fetched = { key: "", at: 0 };
  let [workload, picked] = [null, ""];

  async function fetchReadings(key, pageToken = "") {
    const request = { workload: workload.id, history: true, pageSize: PAGE_SIZE, pageToken };
    const { parts = [], nextPageToken } = await rpc("FleetService.ListReadings", request, signal);
    const found = parts.find((each) => keyOf(each) === key);
    if (found) return { found, pageToken };
    return nextPageToken ? fetchReadings(key, nextPageToken) : {};
  }

  async function show(latest, now) {
    workload = latest;
    const parts = partsOf(workload);
    if (!parts.length) return;
    // Until the user picks one, it moves on to each new attempt.
    const part = parts.find((each) => keyOf(each) === picked) ?? parts[0];
    const key = keyOf(part);
    setOptions(
      choice,
      parts.map((each) => [each.label, keyOf(each)]),
    );
    if (choice.value !== key) choice.value = key;
    const isSame = fetched.key === key && fetched.ended === part.ended;
    if (!isSame || (!part.ended && now - fetched.at >= REFRESH_SECONDS)) {
      const answer = await fetchReadings(key, isSame ? fetched.pageToken : "");
      if (choice.value !== key) return;
      fetched = { key, at: now, ended: part.ended, ...answer };
    }
    const shown = { ...fetched.found, ...part };
    node.hidden = false;
    grid.hidden = !shown.summary && !shown.readings;
    setText(note, footnote(shown));
    await Promise.all(tiles.map((tile) => tile.show(shown)));
  }

  choice.addEventListener("change", () => {
    picked = choice.value;
    show(workload, fetched.at).catch(() => {}); // The next poll tries again.
  });
  node.hidden = true;
  return { node, show };
}
