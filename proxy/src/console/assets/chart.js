// Stacked bars over time. Widths are percentages, so a plot fits any screen without being redrawn.

import { h, svg } from "./dom.js";
import { clock, compact, day, moment, number } from "./format.js";

const HEIGHT = 150;
const DAY_MS = 86_400_000;

/**
 * The least round number that is no less than `value` and has a whole half.
 * @param {number} value
 */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [2, 4, 6, 8, 10].map((factor) => factor * unit).find((top) => top >= value) ?? value;
}

/**
 * @param {string} title
 * @param {number[]} times One for each bar.
 * @param {{ label: string, tone: string, values: number[] }[]} series From the bottom up.
 */
export function chart(title, times, series) {
  const sum = (/** @type {number[]} */ values) => values.reduce((total, value) => total + value, 0);
  const stacks = times.map((_, index) => series.map(({ values }) => values[index] ?? 0));
  const top = ceiling(Math.max(0, ...stacks.map(sum)));
  const width = 100 / times.length;
  const bars = stacks.map((stack, index) => {
    const tip = series.map(({ label }, level) => `${label} ${number(stack[level] ?? 0)}`).join(" · ");
    return svg(
      "g",
      {},
      svg("title", {}, `${moment(times[index] ?? 0)}: ${tip}`),
      svg("rect", { class: "lane", x: `${index * width}%`, width: `${width}%`, height: HEIGHT }),
      stack.map(
        (value, level) =>
          value > 0 &&
          svg("rect", {
            class: series[level]?.tone,
            x: `${(index + 0.12) * width}%`,
            width: `${width * 0.76}%`,
            y: HEIGHT * (1 - sum(stack.slice(0, level + 1)) / top),
            height: (HEIGHT * value) / top,
          }),
      ),
    );
  });
  const isLong = (times.at(-1) ?? 0) - (times[0] ?? 0) > 2 * DAY_MS;
  const ticks = [0, 1, 2, 3, 4].flatMap((quarter) => times[Math.round(((times.length - 1) * quarter) / 4)] ?? []);
  const peaks = series.map(({ label, values }) => `${label} peaks at ${number(Math.max(...values))}`);
  return h(
    "div",
    { class: "chart" },
    h(
      "div",
      { class: "scale", "aria-hidden": "true" },
      [top, top / 2, 0].map((value) => h("span", {}, compact(value))),
    ),
    svg(
      "svg",
      { role: "img", "aria-label": `${title}: ${peaks.join(", ")}`, width: "100%", height: HEIGHT },
      [0, HEIGHT / 2, HEIGHT].map((y) => svg("line", { x2: "100%", y1: y, y2: y })),
      bars,
    ),
    h(
      "div",
      { class: "ticks", "aria-hidden": "true" },
      ticks.map((time) => h("span", {}, isLong ? day(time) : clock(time).slice(0, 5))),
    ),
    series.length > 1 &&
      h(
        "div",
        { class: "legend" },
        series.map(({ label, tone }) => h("span", {}, h("span", { class: `dot ${tone}` }), label)),
      ),
  );
}
