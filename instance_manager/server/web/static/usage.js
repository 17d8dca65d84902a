// The view of what was held and used in a period, at `#/usage`.

import { poll, rpc, serverNow } from "./api.js";
import { element, setText } from "./dom.js";
import { moment, naturally, percent, sentence } from "./formatting.js";
import { address, parameters } from "./router.js";
import { PERIODS, dayCount, dayOf, daysOf, midnight } from "./views/periods.js";
import { SPLITS, usageChart } from "./views/usage_chart.js";
import { gpuHours, hours, machineHours, mostHeldFirst, totalsBy } from "./views/usage_sums.js";
import {
  card,
  choice,
  control,
  field,
  meter,
  pagedTable,
  setFacts,
  setOptions,
  setValues,
} from "./views/widgets.js";

const REFRESH_SECONDS = 60;
const MAX_DAYS = 366;
const [USUAL_PERIOD, OTHER_PERIOD] = ["Last 30 days", "Other"];
const GROUPS = { User: "user", Day: "day", Project: "project", Model: "model" };

const { timeZone } = Intl.DateTimeFormat().resolvedOptions();
const amounts = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const money = ({ cost, isAllPriced }) =>
  cost === null ? "unknown" : (isAllPriced ? "" : "at least ") + amounts.format(cost);
// Of the time that was measured, so that an old agent makes nobody look idle.
const busyShare = ({ busy, measured }) => (busy === null || !measured ? null : busy / measured);

function gpuColumns(group) {
  const named = (heading) => [
    heading,
    (row) => group() === heading && (row.name || "(none)"),
    "words",
  ];
  const share = (part) => (part === null ? "unknown" : meter(part, percent(100 * part)));
  return [
    ...Object.keys(GROUPS).map(named),
    ["Held", (row) => hours(row.held), "figure"],
    ["Measured", (row) => hours(row.measured), "figure"],
    ["Busy", (row) => hours(row.busy), "figure"],
    ["Busy, of measured", (row) => share(busyShare(row)), "figure"],
  ];
}

const MACHINE_COLUMNS = [
  ["Pool", (row) => row.name, "words"],
  ["Machine-hours", (row) => hours(row.hours), "figure"],
  ["Cost", (row) => money(row), "figure"],
];

function totals(gpus, machines) {
  const all = gpuHours(gpus);
  return {
    "GPU-hours held": hours(all.held),
    "GPU-hours busy": hours(all.held ? all.busy : 0),
    "Busy, of measured": busyShare(all) !== null && percent(100 * busyShare(all)),
    "Cost of machines": machines.length && money(machineHours(machines)),
  };
}

function footnote({ completeSince }, first) {
  const zone = `Days are those of ${timeZone}.`;
  if (!completeSince) return zone;
  const missing = completeSince > midnight(first) ? " Earlier use may be missing." : "";
  return `The figures are complete from ${moment(completeSince)}.${missing} ${zone}`;
}

const slug = (name) => name.toLowerCase().replaceAll(" ", "-");

// It starts from `given`, the parameters of the address.
function periodPicker(given, onChange) {
  const names = [...Object.keys(PERIODS), OTHER_PERIOD];
  const preset = control("select", { name: "period" }, ...names.map((name) => new Option(name)));
  const [from, to] = ["from", "to"].map((name) => control("input", { type: "date", name }));
  const fields = [field("Period", preset), field("From", from), field("To", to)];
  function days() {
    const known = PERIODS[preset.value]?.(dayOf(serverNow()));
    // A poll must not disturb a date that is being typed.
    if (known && `${known}` !== `${from.value},${to.value}`) [from.value, to.value] = known;
    const count = dayCount(from.value, to.value);
    if (!(count > 0)) throw new Error("choose a first day, and a last day that is not before it");
    if (count > MAX_DAYS) throw new Error(`choose at most ${MAX_DAYS} days, or use “gim usage”`);
    return daysOf(from.value, to.value);
  }
  function chosen() {
    if (preset.value === OTHER_PERIOD) return { from: from.value, to: to.value };
    return { period: preset.value !== USUAL_PERIOD && slug(preset.value) };
  }
  [from.value, to.value] = [given.get("from"), given.get("to")];
  const named = Object.keys(PERIODS).find((name) => slug(name) === given.get("period"));
  preset.value = named ?? (given.has("from") || given.has("to") ? OTHER_PERIOD : USUAL_PERIOD);
  preset.addEventListener("change", onChange);
  for (const input of [from, to]) {
    input.addEventListener("input", () => {
      preset.value = OTHER_PERIOD;
      onChange();
    });
  }
  return { fields, days, chosen };
}

export function showUsage(container, signal) {
  let [report, days, dueAt, latest] = [{}, [], 0, 0];
  const period = periodPicker(parameters(), () => remember(load));
  const user = control("select", { name: "user" });
  const [split, group] = [choice(Object.keys(SPLITS), draw), choice(Object.keys(GROUPS), draw)];
  const [figures, chart] = [element("dl", "figures"), usageChart(signal)];
  const [note, empty] = [element("p", "quiet"), element("p", "quiet nothing")];
  const problem = control("p", { className: "bad", role: "alert" });
  const gpuTable = pagedTable(gpuColumns(group.value), (row) => row.name);
  const machineTable = pagedTable(MACHINE_COLUMNS, (row) => row.name);
  const tools = element("div", "tools", ...period.fields, field("User", user));
  const heading = element("div", "title-bar", element("h2", "", "Usage"), tools);
  const gpuCards = [
    card("GPU-hours held each day", "daily", [split.node], chart.node),
    card("GPU-hours", "totals", [group.node], gpuTable.node),
  ];
  const machineCard = card("Launched machines", "machines", [], machineTable.node);
  const results = element("div", "results", figures, empty, ...gpuCards, machineCard);
  const top = element("section", "card overview", heading, problem, note);
  setOptions(user, [["", parameters().get("user") ?? ""]]);
  results.hidden = true;
  container.replaceChildren(element("div", "usage", top, results));
  user.addEventListener("change", () => remember(draw));

  function remember(then) {
    history.replaceState(null, "", address("/usage", { ...period.chosen(), user: user.value }));
    then();
  }

  async function draw() {
    const gpus = (report.gpus ?? []).filter((row) => !user.value || row.user === user.value);
    // Machines are launched for pools, not for users.
    const machines = user.value ? [] : (report.machines ?? []);
    const rows = totalsBy(gpus, GROUPS[group.value()], gpuHours);
    const latestFirst = (a, b) => naturally(b.name, a.name);
    setFacts(figures, totals(gpus, machines));
    setText(empty, gpus.length ? "" : "No GPUs were held in this period.");
    gpuTable.show(group.value() === "Day" ? rows.sort(latestFirst) : mostHeldFirst(rows));
    machineTable.show(totalsBy(machines, "pool", machineHours).sort((a, b) => b.cost - a.cost));
    for (const each of gpuCards) each.hidden = !gpus.length;
    machineCard.hidden = !machines.length;
    if (gpus.length) await chart.show(gpus, days, split.value());
  }

  async function load() {
    const mine = ++latest;
    let wanted = null;
    try {
      wanted = period.days();
      const bounds = { since: midnight(wanted[0]), until: midnight(wanted.at(-1), 1) };
      const request = { ...bounds, byDay: true, timeZone };
      const answer = await rpc("QueueService.GetUsageReport", request, signal);
      if (mine !== latest) return;
      [report, days, dueAt] = [answer, wanted, serverNow() + REFRESH_SECONDS];
      const users = new Set([user.value, ...(report.gpus ?? []).map((row) => row.user)]);
      const options = [...users]
        .filter(Boolean)
        .sort(naturally)
        .map((name) => [name, name]);
      setOptions(user, [["Everyone", ""], ...options]);
      setText(note, footnote(report, days[0]));
      setValues(problem, []);
      results.hidden = false;
      await draw();
    } catch (error) {
      if (mine !== latest || signal.aborted) return;
      // The figures of another period must not stand under this one's dates.
      results.hidden ||= `${wanted}` !== `${days}`;
      dueAt = serverNow() + (error.status === 400 ? REFRESH_SECONDS : 0);
      setValues(problem, [sentence(error.message)]);
    }
  }
  poll(() => serverNow() >= dueAt && load(), signal);
}
