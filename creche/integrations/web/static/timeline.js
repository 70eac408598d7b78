// A time axis, and bars to draw on it.

import { h } from "./dom.js";
import { DAY, HOUR, MINUTE, SECOND, amount, duration } from "./words.js";

const INTERVALS = [
  ...[1, 5, 10, 50, 100, 250, 500],
  ...[SECOND, MINUTE].flatMap((unit) => [1, 2, 5, 10, 15, 30].map((n) => n * unit)),
  ...[1, 2, 3, 6, 12].map((n) => n * HOUR),
];
const TICKS = 5;

/** What a row was charged. A line may break between two units, and never within one. */
export const cost = (usage) =>
  Object.entries(usage).map(([unit, n]) => h("span", amount(n), " ", h("bdi", unit)));

/** An axis that spans all these times. */
export function axis(times) {
  const start = Math.min(...times);
  const span = Math.max(1, Math.max(...times) - start);
  const tick =
    INTERVALS.find((size) => span / size <= TICKS) ?? Math.ceil(span / TICKS / DAY) * DAY;
  const share = (ms) => `${(100 * Math.max(0, ms)) / span}%`;
  const labels = Array.from({ length: Math.ceil((0.9 * span) / tick) }, (_, n) =>
    h("span", { style: `left: ${share(n * tick)}` }, n ? duration(n * tick) : "0"),
  );
  return {
    scale: h(".lane.axis", { "aria-hidden": "true" }, h("span.track", labels)),
    track: (...bars) => h("span.track", { style: `--tick: ${share(tick)}` }, bars),
    bar: (kind, from, to) =>
      h(`i.${kind}`, { style: `left: ${share(from - start)}; width: ${share(to - from)}` }),
  };
}
