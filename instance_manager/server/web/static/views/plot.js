// Plots, drawn by uPlot in the page's colours. The library is fetched when the first is shown.

import { NO_ANSWER, failure } from "../api.js";
import { control } from "./widgets.js";

const FONT = '12px system-ui, "Liberation Sans", sans-serif';

let loading = null;

function library() {
  loading ??= new Promise((onload, onerror) => {
    const href = new URL("../uplot/uPlot.min.css", import.meta.url);
    document.head.prepend(control("link", { rel: "stylesheet", href, onload, onerror }));
  }).then(
    () => import("../uplot/uPlot.esm.js"),
    () => {
      loading = null;
      throw failure(0, NO_ANSWER);
    },
  );
  return loading;
}

// A canvas cannot read CSS variables, so uPlot asks for each colour whenever it draws.
export const colour =
  (name, alpha = "") =>
  () =>
    getComputedStyle(document.documentElement)
      .getPropertyValue(name)
      .replace(/^#\w{6}$/, `$&${alpha}`);

export function axis(options) {
  const lines = { stroke: colour("--line"), width: 1 };
  return { font: FONT, stroke: colour("--quiet"), grid: lines, ticks: { show: false }, ...options };
}

// `onPoint` gets the index of the data under the pointer, or null.
export function plot(height, onPoint, signal) {
  const node = control("div", { className: "plot", role: "img" });
  let [chart, shape] = [null, null];
  const observer = new ResizeObserver(() => chart?.setSize({ width: node.clientWidth, height }));
  node.style.height = `${height}px`;
  observer.observe(node);
  const scheme = matchMedia("(prefers-color-scheme: dark)");
  scheme.addEventListener("change", () => chart?.redraw(), { signal });
  signal.addEventListener("abort", () => {
    observer.disconnect();
    chart?.destroy();
  });

  // The chart is made anew, from `options(uPlot)`, only when `key` changes.
  async function show(key, options, data) {
    const { default: uPlot } = await library();
    if (signal.aborted) return;
    if (key === shape) return chart.setData(data);
    chart?.destroy();
    const common = {
      width: node.clientWidth,
      height,
      padding: [10, 12, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, points: { show: false } },
      hooks: { setCursor: [({ cursor }) => onPoint(cursor.idx ?? null)] },
    };
    [chart, shape] = [new uPlot({ ...common, ...options(uPlot) }, data, node), key];
  }
  return { node, show };
}
