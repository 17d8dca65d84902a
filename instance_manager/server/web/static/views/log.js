// A workload's log: the choice of which one, and the box that follows it.

import { mayControl } from "../actions.js";
import { me } from "../api.js";
import { element, setText, sync } from "../dom.js";
import { LogReader } from "./log_reader.js";
import { attemptsOf, kindOf } from "./records.js";
import { BOLD } from "./terminal.js";
import { button, card, control, field, setOptions, setValues } from "./widgets.js";

const REDRAW_MS = 100;
const NEAR_THE_END = 8;

function drawLine({ text, styles, remark }) {
  if (remark) return element("div", "remark", remark);
  const runs = [...styles.matchAll(/([^])\1*/g)].map(({ 0: run, index }) => {
    const [style, piece] = [run.charCodeAt(0), text.slice(index, index + run.length)];
    const classes = `ansi-${style % BOLD}${style & BOLD ? " bold" : ""}`;
    return style ? element("span", classes, piece) : piece;
  });
  return element("div", "", ...runs);
}

// It follows only while it is scrolled to its end. Otherwise it is left exactly as it is.
function logBox() {
  const box = control("div", {
    className: "output",
    tabIndex: 0,
    role: "region",
    ariaLabel: "Log",
  });
  const jump = button("Follow ↓", "jump", () => {
    box.focus();
    box.scrollTop = box.scrollHeight;
  });
  let [lines, timer, followedTop] = [[], 0, 0];
  // A box that gets narrower also leaves its end, but without moving up.
  const isFollowing = () =>
    box.scrollTop >= followedTop ||
    box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_THE_END;
  function draw() {
    timer = 0;
    jump.hidden = isFollowing();
    if (!jump.hidden) return;
    const shown = lines.at(-1)?.text === "" ? lines.slice(0, -1) : lines;
    sync(box, shown, (line) => line, drawLine);
    box.scrollTop = box.scrollHeight;
    followedTop = box.scrollTop;
  }
  function show(latest) {
    if (latest !== lines) [lines, followedTop] = [latest, 0];
    timer ||= setTimeout(draw, REDRAW_MS);
  }
  box.addEventListener("scroll", () => show(lines));
  jump.hidden = true;
  return { node: element("div", "log-box", box, jump), show };
}

// Where the last failure began, as the other parts' logs mostly show only that they were stopped.
// Otherwise, a job's first replica or the first that a service still runs.
function firstChoice(workload, attempts) {
  const failed = attempts
    .filter((each) => "failedPart" in each)
    .sort((a, b) => a.exit?.at - b.exit?.at);
  if (workload.state === "FAILED" && failed.length)
    return [failed.at(-1).index, failed.at(-1).failedPart];
  const live = workload.spec.kind === "SERVICE" && attempts.find((each) => !each.exit);
  return [(live || attempts[0]).index, 0];
}

function footnote({ state, error, terminal, hasSkipped }, command) {
  if (state === "refused") return error;
  if (state === "retrying") return `${error} The log will go on from here when it can.`;
  if (hasSkipped || terminal.hasDropped)
    return `Earlier lines are left out; “${command}” has them.`;
  if (terminal.lines.length > 1 || terminal.lines[0].text) return "";
  return state === "ended" ? "It printed nothing." : "It has printed nothing yet.";
}

export function logPanel(signal) {
  const [replica, part, attempt] = ["replica", "part", "attempt"].map((name) =>
    control("select", { name }),
  );
  const choices = [field("Replica", replica), field("Part", part), field("Attempt", attempt)];
  const tools = element("div", "tools", ...choices);
  const [box, note, mark] = [logBox(), element("p", "quiet"), element("span", "quiet log-state")];
  const node = card("Log", "log", [mark, tools], box.node, note);
  let [workload, reader] = [null, null];

  function offerChoices() {
    const attempts = attemptsOf(workload);
    const numbered = (values) => [...new Set(values)].map((value) => [`${value}`, value]);
    setOptions(replica, numbered(attempts.map((each) => each.index)));
    setOptions(part, numbered(Array(workload.spec.nodes ?? 1).keys()));
    if (!reader) [replica.value, part.value] = firstChoice(workload, attempts);
    const own = attempts.filter((each) => each.index === Number(replica.value)).reverse();
    setOptions(attempt, [
      ["Latest", 0],
      ...numbered(own.length > 1 ? own.map((each) => each.number) : []),
    ]);
  }

  function open() {
    const chosen = [replica, part, attempt].map(({ name, value }) => [name, Number(value)]);
    const flags = chosen.filter(([, value]) => value).map(([name, value]) => ` --${name} ${value}`);
    const redraw = () => {
      box.show(reader.terminal.lines);
      setValues(note, [footnote(reader, `gim logs ${workload.id}${flags.join("")}`)]);
      setText(mark, { following: "Following", retrying: "Reconnecting" }[reader.state] ?? "");
    };
    reader?.pause();
    reader = new LogReader({ workload: workload.id, ...Object.fromEntries(chosen) }, () => {
      if (reader === opened) redraw();
    });
    const opened = reader;
    redraw();
    attend();
  }

  // A browser keeps at most six connections to a server, for all of its tabs together.
  const attend = () => (document.hidden || signal.aborted ? reader?.pause() : reader?.resume());
  document.addEventListener("visibilitychange", attend, { signal });
  signal.addEventListener("abort", attend);
  tools.addEventListener("change", ({ target }) => {
    if (target === replica) attempt.value = 0;
    offerChoices();
    open();
  });

  async function show(latest) {
    workload = latest;
    const hasLog = ["job", "service"].includes(kindOf(workload)) && attemptsOf(workload).length;
    const isAllowed = hasLog && mayControl(await me(), workload.owner);
    node.hidden = !hasLog;
    tools.hidden = box.node.hidden = !isAllowed;
    if (!isAllowed)
      return setValues(note, [`Only ${workload.owner} and admins may read this log.`]);
    offerChoices();
    if (!reader) open();
  }

  // A stream from a server that froze never fails, so it is replaced once another answers.
  function reconnect() {
    reader?.pause();
    attend();
  }
  node.hidden = true;
  return { node, show, reconnect };
}
