// The counts by status, and the chart of how tasks have ended.

import { at, changed } from "./address.js";
import { h } from "./dom.js";
import { watch } from "./feeds.js";
import { oldMark } from "./parts.js";
import { SECOND, count, instant } from "./words.js";

const TILES = ["all", "running", "queued", "succeeded", "blocked", "failures", "cancelled"];
const ENDINGS = ["succeeded", "blocked", "cancelled", "failures"];
const RANGES = [
  ["hour", "1h"],
  ["day", "24h"],
  ["week", "7d"],
];
const label = (name) => (name === "failures" ? "failed" : name);

export function dashboard({ data }) {
  const tile = (name) => {
    const n = data?.counts[name];
    return h(
      "a.tile",
      {
        key: name,
        class: n ? name : "none",
        "aria-current": name === (at("show") ?? "all") && "true",
      },
      { href: changed({ show: name === "all" ? null : name, after: null }) },
      h("span", label(name)),
      h("b", n === undefined ? "–" : count(n)),
    );
  };
  return h(
    ".dashboard",
    h("nav.card.tiles", { "aria-label": "Tasks by status" }, TILES.map(tile)),
    !at("task") && chart(),
  );
}

function chart() {
  const range = at("range") ?? "hour";
  const feed = watch("throughput", { range }, { every: 5 * SECOND });
  const periods = feed.data?.periods ?? [];
  const total = (period) => ENDINGS.reduce((sum, name) => sum + period[name], 0);
  const sum = (of) => count(periods.reduce((n, period) => n + of(period), 0));
  const peak = Math.max(1, ...periods.map(total));
  const column = (period) => {
    const parts = ENDINGS.filter((name) => period[name]);
    const said = parts.map((name) => `${count(period[name])} ${label(name)}`).join(", ");
    return h(
      ".column",
      { key: period.start, title: `From ${instant(period.start)}: ${said || "none ended"}` },
      parts.map((name) =>
        h("i", { key: name, class: name, style: `height: ${(100 * period[name]) / peak}%` }),
      ),
    );
  };
  const choice = ([name, short]) =>
    h("a", { href: changed({ range: name }), "aria-current": name === range && "true" }, short);
  const totals = [
    h("b", sum(total)),
    " ended · ",
    h(
      "b.failures",
      sum((p) => p.failures),
    ),
    " failed",
  ];
  return h(
    "figure.card.chart",
    { "aria-label": "Throughput" },
    h(
      "figcaption",
      oldMark(feed) || h("span", feed.data ? totals : (feed.error?.message ?? "Loading…")),
      h("nav.choices", { "aria-label": "Range" }, RANGES.map(choice)),
    ),
    h(".columns", periods.map(column)),
  );
}
