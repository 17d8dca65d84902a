// GPU-hours for each day as stacked bars, split by user or into busy and idle.

import { element, setText, sync, userName } from "../dom.js";
import { plural } from "../formatting.js";
import { axis, colour, plot } from "./plot.js";
import { gpuHours, hours, hoursEachDay, mostHeldFirst, totalsBy } from "./usage_sums.js";

const HEIGHT = 260;
// More colours than these cannot be told apart, so the remaining users share a grey. The map's
// colours will not do, as two users may have the same one.
const PALETTE = ["#4c8bf5", "#f0a030", "#22ab84", "#d9609f", "#8f6ee0", "#5cc8e8", "#b5b52e"];

// Each gives the layers of the bars, from the bottom.
function byUser(rows, days) {
  const users = mostHeldFirst(totalsBy(rows, "user", gpuHours)).map(({ name }) => name);
  const named = users.slice(0, PALETTE.length);
  const held = (isOwn) => hoursEachDay(rows.filter(isOwn), days).map((day) => day.held);
  const layers = named.map((label, at) => {
    return { label, paint: PALETTE[at], values: held((row) => row.user === label) };
  });
  if (named.length === users.length) return layers;
  const label = plural(users.length - named.length, "other user");
  return [...layers, { label, paint: "--edge", values: held((row) => !named.includes(row.user)) }];
}

function byUse(rows, days) {
  const totals = hoursEachDay(rows, days);
  const layer = (label, paint, valueOf) => ({ label, paint, values: totals.map(valueOf) });
  const ifMeasured = (day, value) => (day.busy === null && day.held ? null : Math.max(0, value));
  return [
    layer("busy", "--accent", (day) => ifMeasured(day, day.busy)),
    layer("held but idle", PALETTE[1], (day) => ifMeasured(day, day.measured - day.busy)),
    layer("held, use unknown", "--edge", (day) => Math.max(0, day.held - day.measured)),
  ];
}

export const SPLITS = { "By user": byUser, "Busy and idle": byUse };

const isVariable = (paint) => paint.startsWith("--");

function options(uPlot, layers, days) {
  const paths = uPlot.paths.bars({ size: [0.75, 64] });
  const bars = ({ paint }) => {
    return {
      paths,
      width: 0,
      fill: isVariable(paint) ? colour(paint) : paint,
      points: { show: false },
    };
  };
  const dayLabels = (_, places) => places.map((at) => days[at]?.slice(5) ?? "");
  const figures = (_, values) =>
    values.map((value) => value.toLocaleString("en", { maximumFractionDigits: 6 }));
  return {
    scales: {
      x: { time: false, range: [-0.5, days.length - 0.5] },
      y: { range: (_, __, most) => [0, 1.05 * most || 1] },
    },
    axes: [
      axis({
        values: dayLabels,
        incrs: [1, 2, 7, 14, 28, 56, 112, 224, 448],
        size: 26,
        grid: { show: false },
      }),
      axis({ values: figures, size: 54, space: 40 }),
    ],
    series: [{}, ...layers.map(bars).reverse()],
  };
}

// Each layer is drawn from the ground up to its top, the tallest first.
function stacked(layers, days) {
  let tops = days.map(() => 0);
  const raised = layers.map(({ values }) => (tops = tops.map((top, at) => top + values[at])));
  return [[...days.keys()], ...raised.reverse()];
}

function drawEntry({ label, paint }) {
  const sample = element("span", "sample");
  sample.style.background = isVariable(paint) ? `var(${paint})` : paint;
  return element("li", "", sample, userName(label), element("b"));
}

export function usageChart(signal) {
  const [caption, legend] = [element("p", "quiet caption"), element("ul", "key")];
  let [layers, days] = [[], []];
  // The legend gives the figures of the day under the pointer, or else those of the period.
  function tell(at) {
    const total = (values) => {
      const sum = values.reduce((a, b) => a + b, 0);
      return !sum && values.includes(null) ? null : sum;
    };
    setText(caption, at in days ? `GPU-hours on ${days[at]}` : "GPU-hours in the whole period");
    layers.forEach(({ values }, place) => {
      setText(legend.children[place].lastChild, hours(at in days ? values[at] : total(values)));
    });
  }
  const chart = plot(HEIGHT, tell, signal);
  chart.node.ariaLabel = "GPU-hours for each day. The table below has the figures.";

  async function show(rows, period, split) {
    [layers, days] = [SPLITS[split](rows, period), period];
    const keyOf = ({ label, paint }) => `${paint} ${label}`;
    sync(legend, layers, keyOf, drawEntry);
    tell(null);
    const shape = JSON.stringify([layers.map(keyOf), days]);
    await chart.show(shape, (uPlot) => options(uPlot, layers, days), stacked(layers, days));
  }
  return { node: element("div", "", chart.node, caption, legend), show };
}
