// Draws the charts, whose points the server puts into the page.
"use strict";

const WHOLE_STEPS = [...Array(12).keys()].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));
const charts = new WeakMap();
const compact = new Intl.NumberFormat(document.documentElement.lang, { notation: "compact", maximumSignificantDigits: 3 });

function clock(seconds, step) {
  const day = step >= 6 * 3600 ? { month: "short", day: "numeric" } : {};
  const time = step < 86400 ? { hour: "2-digit", minute: "2-digit", hourCycle: "h23" } : {};
  const second = step < 60 ? { second: "2-digit" } : {};
  return new Date(seconds * 1000).toLocaleString(document.documentElement.lang, { ...day, ...time, ...second });
}

function newChart(element) {
  const isCount = "count" in element.dataset;
  const style = (property) => () => getComputedStyle(element)[property];
  const axis = { stroke: style("caretColor"), font: "11px Inter, sans-serif", ticks: { show: false } };
  const readout = (chart) => {
    const at = chart.cursor.idx;
    element.parentNode.querySelector("output").textContent =
      at == null ? "" : `${compact.format(chart.data[1][at])} · ${clock(chart.data[0][at], 1)}`;
  };
  const chart = new uPlot({
    width: element.clientWidth,
    height: element.clientHeight,
    padding: [8, 18, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, sync: { key: "run" } },
    scales: { y: { range: (_, __, most) => [0, most * 1.15 || 1] } },
    axes: [
      { ...axis, size: 26, space: 84, grid: { show: false },
        values: (_, ticks, __, ___, step) => ticks.map((tick) => clock(tick, step)) },
      { ...axis, size: 42, space: 28, grid: { stroke: style("borderTopColor"), width: 1 },
        values: (_, ticks) => ticks.map(compact.format), ...(isCount && { incrs: WHOLE_STEPS }) },
    ],
    series: [{}, {
      stroke: style("color"),
      fill: () => style("color")().replace(")", ", 0.12)"),
      width: 1.75,
      points: { show: (chart) => chart.data[0].length < 2 },
    }],
    hooks: { setCursor: [readout] },
  }, [[], []], element);
  new ResizeObserver(() => {
    if (element.isConnected) chart.setSize({ width: element.clientWidth, height: element.clientHeight });
  }).observe(element);
  return chart;
}

function drawCharts() {
  for (const element of document.querySelectorAll(".chart")) {
    if (!charts.has(element)) charts.set(element, newChart(element));
    charts.get(element).setData(JSON.parse(element.dataset.points));
  }
}

document.fonts.ready.then(drawCharts);
document.addEventListener("redraw", drawCharts);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
