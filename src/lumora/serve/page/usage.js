// Usage over a period: totals, a chart of one measure, and a table of them all.

import * as api from "./api.js";
import { barChart, swatch } from "./chart.js";
import { byId, html, setChildren, setText } from "./dom.js";
import * as format from "./format.js";

const COLOURS = 6;
const CLOCK = { hour: "numeric", minute: "2-digit" };
const DATE = { month: "short", day: "numeric", timeZone: "UTC" };

// A longer period is more work for the service, and changes less: it is fetched less often.
const PERIODS = {
  hour: { step: 60, bars: 60, labelEvery: 10, unit: "minute", times: CLOCK, freshMs: 0 },
  day: { step: 3600, bars: 24, labelEvery: 4, unit: "hour", times: CLOCK, freshMs: 10_000 },
  month: { step: 86400, bars: 30, labelEvery: 5, unit: "day (UTC)", times: DATE, freshMs: 30_000 },
};

const MEASURES = {
  Seconds: { of: (row) => row.seconds, write: format.amount },
  Requests: { of: (row) => row.requests, write: format.count, whole: true },
  Cost: { of: (row) => row.cost, write: format.cost },
  Tokens: { of: (row) => row.input_tokens + row.output_tokens, write: format.count, whole: true },
};

const TOKEN_COLUMNS = {
  "Tokens in": { of: (row) => row.input_tokens, write: format.count },
  "Tokens out": { of: (row) => row.output_tokens, write: format.count },
};

const chosen = (name) => byId("usage").querySelector(`[name=${name}]:checked`).value;
const total = (rows, measure) => rows.reduce((sum, row) => sum + measure.of(row), 0);

/** Groups, the largest first. Those beyond the palette share its last colour, and one series. */
function grouped(rows, field, measure) {
  const groups = [...Map.groupBy(rows, (row) => row[field])]
    .map(([name, rows]) => ({ name, rows, size: total(rows, measure), colour: COLOURS }))
    .sort((a, b) => b.size - a.size);
  // Colours go by name, so they stay put when the ranks change.
  groups.slice(0, COLOURS).sort((a, b) => a.name.localeCompare(b.name))
    .forEach((group, colour) => Object.assign(group, { colour }));
  return groups;
}

function series(groups, measure, since, { step, bars }) {
  return [...Map.groupBy(groups, (group) => group.colour)].map(([colour, members]) => {
    const values = Array(bars).fill(0);
    for (const row of members.flatMap((group) => group.rows)) {
      // A new step may have begun while the request was on its way.
      values[Math.min(Math.floor((row.time - since) / step), bars - 1)] += measure.of(row);
    }
    return { name: members.length > 1 ? "Others" : members[0].name, colour, values };
  }).sort((a, b) => a.colour - b.colour);
}

function table(groups, field) {
  if (!groups.length) return [];
  const { Tokens, ...others } = MEASURES;
  const hasTokens = groups.some(({ rows }) => total(rows, Tokens) > 0);
  const columns = { ...others, ...(hasTokens && TOKEN_COLUMNS) };
  const titles = [field === "key" ? "Key" : "Deployment", ...Object.keys(columns)];
  const head = html("tr", {}, ...titles.map((title) => html("th", { scope: "col" }, title)));
  const lines = groups.map(({ name, colour, rows }) => {
    const cells = Object.entries(columns).map(([title, column]) => {
      return html("td", { "data-title": title }, column.write(total(rows, column)));
    });
    return html("tr", {}, html("th", { scope: "row" }, swatch(colour), name), ...cells);
  });
  return [html("thead", {}, head), html("tbody", {}, ...lines)];
}

export function usagePanel() {
  const drawChart = barChart(byId("chart"), byId("reading"));
  const totals = new Map();
  let loaded, pending, caller;

  for (const [title, measure] of Object.entries(MEASURES)) {
    const radio = html("input", { type: "radio", name: "measure", value: title });
    radio.checked = totals.size === 0;
    totals.set(measure, html("strong", {}, "0"));
    byId("measures").append(html("label", {}, radio, html("span", {}, title), totals.get(measure)));
  }

  function draw() {
    const { rows, since, period } = loaded;
    const [title, field] = [chosen("measure"), chosen("group")];
    const measure = MEASURES[title];
    const groups = grouped(rows, field, measure);
    for (const [each, node] of totals) setText(node, each.write(total(rows, each)));
    setChildren(byId("usage-table"), ...table(groups, field));
    drawChart({
      ...measure,
      caption: `${title} per ${period.unit}`,
      series: series(groups, measure, since, period),
      labelEvery: period.labelEvery,
      labels: Array.from({ length: period.bars }, (_, bar) => {
        return format.time(since + bar * period.step, period.times);
      }),
    });
  }

  async function load() {
    const period = PERIODS[chosen("period")];
    const since = (Math.floor(api.now() / period.step) - period.bars + 1) * period.step;
    const request = (pending = api.request("GET", `api/usage?since=${since}&step=${period.step}`));
    const { usage, error } = await request.catch((error) => ({ error }));
    if (request !== pending) return;
    pending = null;
    // The page as a whole says when the service is down.
    setText(byId("usage-error"), error?.status ? error.message : "");
    if (error) return;
    loaded = { rows: usage, since, period, at: Date.now() };
    draw();
  }

  byId("usage").addEventListener("change", (event) => {
    if (event.target.name === "period") load();
    else if (loaded) draw();
  });

  return ({ service }) => {
    const own = service.right === "deploy" ? "" : " This key sees only its own usage.";
    const price = service.price ? `, at ${format.cost(service.price)} a second` : "";
    setText(byId("usage-note"), `Only the time in which a model runs is counted${price}.${own}`);
    const period = PERIODS[chosen("period")];
    const fresh = loaded?.period === period && Date.now() - loaded.at < period.freshMs;
    if (service.key !== caller || (!pending && !fresh)) load();
    caller = service.key;
  };
}
