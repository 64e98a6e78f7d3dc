// A stacked bar chart in SVG. The pointer or the arrow keys pick a bar, to read its values.

import { html, setChildren, svg } from "./dom.js";
import * as format from "./format.js";

const HEIGHT = 220;
const TOP = 10;
const BASE = HEIGHT - 24;
const CHARACTER_WIDTH = 7;
const LABEL_WIDTH = 72;

export const swatch = (colour) => html("span", { class: `swatch colour-${colour}` });

/** Round values from 0 to at least `maximum`, in up to four steps. */
function ticks(maximum, whole) {
  const rough = Math.max(maximum / 4, whole ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  return Array.from({ length: Math.ceil(maximum / step) + 1 }, (_, index) => index * step);
}

function chartSvg({ series, labels, labelEvery, whole }, width) {
  const sums = labels.map((_, bar) => series.reduce((sum, { values }) => sum + values[bar], 0));
  const maximum = Math.max(...sums);
  const levels = maximum > 0 ? ticks(maximum, whole) : [0];
  const longest = Math.max(...levels.map((level) => format.compact(level).length));
  const left = 10 + CHARACTER_WIDTH * longest;
  const slot = (width - left) / labels.length;
  const scale = (BASE - TOP) / (levels.at(-1) || 1);

  const grid = levels.flatMap((level) => {
    const y = Math.round(BASE - level * scale) + 0.5;
    return [
      svg("line", { x1: left, x2: width, y1: y, y2: y }),
      svg("text", { x: left - 8, y: y + 4, "text-anchor": "end" }, format.compact(level)),
    ];
  });

  const every = labelEvery * Math.ceil(LABEL_WIDTH / (labelEvery * slot));
  const times = labels.flatMap((label, bar) => {
    const x = left + (bar + 0.5) * slot;
    const fromEnd = labels.length - 1 - bar;
    if (fromEnd % every !== Math.floor(every / 2)) return [];
    return [svg("text", { x, y: HEIGHT - 5, "text-anchor": "middle" }, label)];
  });

  const bars = labels.map((_, bar) => {
    const x = left + bar * slot;
    let y = BASE;
    const pieces = series.filter(({ values }) => values[bar] > 0).map(({ values, colour }) => {
      const height = Math.max(values[bar] * scale, 1);
      y -= height;
      const box = { x: x + slot * 0.14, y, width: slot * 0.72, height };
      return svg("rect", { ...box, class: `piece colour-${colour}` });
    });
    const column = svg("rect", { x, y: TOP, width: slot, height: BASE - TOP, class: "column" });
    return svg("g", { "data-bar": bar }, column, ...pieces);
  });

  const middle = { x: width / 2, y: BASE / 2, "text-anchor": "middle", class: "nothing" };
  const nothing = maximum > 0 ? [] : [svg("text", middle, "None in this period")];
  const frame = { viewBox: `0 0 ${width} ${HEIGHT}`, height: HEIGHT, "aria-hidden": true };
  return svg("svg", frame, ...grid, ...times, ...bars, ...nothing);
}

function reading({ series, labels, write }, bar) {
  const parts = series.filter(({ values }) => values[bar] > 0).map(({ name, colour, values }) => {
    return html("span", {}, swatch(colour), `${name} `, html("strong", {}, write(values[bar])));
  });
  return [html("strong", {}, labels[bar]), ...(parts.length ? parts : [html("span", {}, "none")])];
}

/** Returns the function that draws data into `frame`. The picked bar is read out in `caption`. */
export function barChart(frame, caption) {
  let data;
  let picked = null;

  function pick(bar) {
    if (!data) return;
    picked = bar === null ? null : Math.max(0, Math.min(bar, data.labels.length - 1));
    frame.querySelector(".picked")?.classList.remove("picked");
    frame.querySelector(`[data-bar="${picked}"]`)?.classList.add("picked");
    setChildren(caption, ...(picked === null ? [data.caption] : reading(data, picked)));
  }

  function draw() {
    if (!data || !frame.clientWidth) return;
    frame.replaceChildren(chartSvg(data, frame.clientWidth));
    pick(picked);
  }

  function point(event) {
    const bar = event.target.closest("[data-bar]");
    if (bar) pick(Number(bar.dataset.bar));
  }

  frame.addEventListener("pointerdown", point);
  frame.addEventListener("pointermove", point);
  frame.addEventListener("pointerleave", () => frame.matches(":focus") || pick(null));
  frame.addEventListener("focus", () => pick(picked ?? Infinity));
  frame.addEventListener("blur", () => pick(null));
  frame.addEventListener("keydown", (event) => {
    const moves = { ArrowLeft: picked - 1, ArrowRight: picked + 1, Home: 0, End: Infinity };
    const bar = moves[event.key];
    if (bar === undefined || event.altKey) return;
    event.preventDefault();
    pick(bar);
  });
  new ResizeObserver(draw).observe(frame);

  return (latest) => {
    data = latest;
    draw();
  };
}
