// One measure of a part, such as its GPU memory: held against used, and its plot over time.

import { element, setText, sync } from "../dom.js";
import { listed, moment, percent, plural, size } from "../formatting.js";
import { axis, colour, plot } from "./plot.js";
import { cpus } from "./records.js";
import { drawMeter } from "./widgets.js";

const HEIGHT = 130;
const steps = (unit, count) => Array.from({ length: count }, (_, power) => unit * 2 ** power);
const MEMORY = { format: size, steps: steps(2 ** 20, 30) };

// `field` is a Reading's and `summary` a UsageSummary's. `held` gives what the part has claimed.
export const MEASURES = [
  {
    title: "GPU use",
    field: "gpuPercent",
    summary: { mean: "meanGpuPercent" },
    held: () => 100,
    heldText: ({ claim }) => claim?.gpus && `${plural(claim.gpus.length, "GPU")} held`,
    needsGpus: true,
    format: percent,
    steps: [25, 50, 100],
  },
  {
    title: "GPU memory",
    field: "gpuMemoryBytes",
    summary: { peak: "peakGpuMemoryBytes" },
    held: ({ claim, heldGpuMemoryBytes }) => heldGpuMemoryBytes ?? claim?.gpus?.[0].memoryBytes,
    heldText: ({ claim }, held) => (held ? `${size(held)} held` : claim && "all of it held"),
    needsGpus: true,
    ...MEMORY,
  },
  {
    title: "CPU",
    field: "cpuMilli",
    summary: { mean: "meanCpuMilli", peak: "peakCpuMilli" },
    held: ({ claim }) => claim?.cpuMilli,
    heldText: ({ claim }, held) => claim && `${held ? cpus(held) : "none"} held`,
    format: cpus,
    steps: [10, 50, 100, ...steps(250, 16)],
  },
  {
    title: "RAM",
    field: "memoryBytes",
    summary: { peak: "peakMemoryBytes" },
    held: ({ claim }) => claim?.memoryBytes,
    heldText: ({ claim }, held) => claim && `${held ? size(held) : "none"} held`,
    ...MEMORY,
  },
];

// A figure that is left out was not measured. It becomes null, which is a gap in the plot.
const figure = (value) => (value === undefined ? null : Number(value));
export const seriesOf = (readings, field) => readings.map((reading) => figure(reading[field]));

// With a single reading, the axis would span years and the claim would have no line.
function aMinuteAtLeast(readings) {
  const at = readings.at(-1)?.at - 60;
  return readings[0]?.at > at ? [{ at }, ...readings] : readings;
}

function timeLabels(_, times) {
  const [span, step] = [times.at(-1) - times[0], times[1] - times[0]];
  const [from, to] =
    step >= 86400 ? [5, 10] : span > 86400 ? [5, 16] : step < 60 ? [11, 19] : [11, 16];
  return times.map((time) => moment(time).slice(from, to));
}

// A reading between two gaps is part of no line, so it gets a dot.
function loneReadings({ data: [, values] }) {
  const isKnown = (at) => Number.isFinite(values[at]);
  return [...values.keys()].filter((at) => isKnown(at) && !isKnown(at - 1) && !isKnown(at + 1));
}

function options({ format, steps }) {
  const ceiling = (_, __, most) => [0, Math.max(steps[0], 1.05 * most)];
  const points = { show: false, filter: loneReadings, size: 5, fill: colour("--accent") };
  return {
    scales: { y: { range: ceiling } },
    axes: [
      axis({ values: timeLabels, space: 85, size: 24, grid: { show: false } }),
      axis({
        values: (_, values) => values.map((v) => (v ? format(v) : "0")),
        incrs: steps,
        space: 18,
        size: 70,
      }),
    ],
    series: [
      {},
      { stroke: colour("--accent"), fill: colour("--accent", "22"), width: 1.5, points },
      { stroke: colour("--warn"), dash: [5, 4], width: 1.5, points: { show: false } },
    ],
  };
}

export function measureTile(measure, signal) {
  const [used, claimed, pointed] = [
    element("div", "used"),
    element("span", "claim"),
    element("span", "quiet"),
  ];
  const told = (value) => (value === null ? "unknown" : measure.format(value));
  let [data, isRunning, pointedAt] = [[[], []], false, null];
  function tell(at) {
    pointedAt = at;
    const [times, values] = data;
    const now = isRunning ? `${told(values.at(-1) ?? null)} now` : "";
    setText(pointed, at in times ? `${told(values[at])} at ${moment(times[at]).slice(11)}` : now);
  }
  const chart = plot(HEIGHT, tell, signal);
  const heading = element("div", "title-bar", element("h4", "", measure.title), pointed);
  const [figures, bar] = [element("div", "title-bar", used, claimed), element("div")];
  const node = element("div", "measure", heading, figures, bar, chart.node);

  // `part` is a PartReadings message, or as much of one as the workload's record gives.
  async function show(part) {
    const [readings, summary] = [aMinuteAtLeast(part.readings ?? []), part.summary ?? {}];
    const held = Number(measure.held(part) ?? 0) || null;
    const known = Object.entries(measure.summary)
      .map(([name, key]) => [name, figure(summary[key])])
      .filter(([, value]) => value !== null);
    const text =
      listed(...known.map(([name, value]) => `${name} ${told(value)}`)) || "not measured";
    const values = seriesOf(readings, measure.field);
    const hasPlot = values.some((value) => value !== null);
    node.hidden = Boolean(measure.needsGpus && !part.hasGpus);
    chart.node.hidden = !hasPlot;
    claimed.classList.toggle("drawn", Boolean(hasPlot && held));
    setText(used, text);
    const shares = !hasPlot && held ? known.slice(0, 1).map(([, value]) => value / held) : [];
    sync(bar, shares, String, drawMeter);
    setText(claimed, measure.heldText(part, held) ?? "");
    [data, isRunning] = [
      [readings.map(({ at }) => at), values, values.map(() => held)],
      hasPlot && !part.ended,
    ];
    tell(pointedAt);
    chart.node.ariaLabel = `${measure.title} over time: ${text}`;
    if (hasPlot && !node.hidden) await chart.show("", () => options(measure), data);
  }
  return { node, show };
}
