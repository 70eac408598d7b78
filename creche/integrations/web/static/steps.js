// A task's steps on a time axis. Each opens to show its value.

import { at } from "./address.js";
import { h } from "./dom.js";
import { watch, whileActive } from "./feeds.js";
import { PAGE, badge, line, loaded, pager, prose, section } from "./parts.js";
import { redraw } from "./redraw.js";
import { retryFromButton } from "./task_actions.js";
import { axis, cost } from "./timeline.js";
import { value } from "./value.js";
import { count, duration, instant, plural } from "./words.js";

const opened = new Set();

export function steps(page) {
  const feed = watch("steps", { id: page.task.id, start: at("steps") }, whileActive(page.task));
  if (feed.data?.total === 0) return null;
  return section(
    "Steps",
    feed.data && h("span", count(feed.data.total)),
    loaded(feed, (data) => list(page, data)),
  );
}

function list(page, { steps, total, now }) {
  const end = (step) => step.ended_at ?? page.task.ended_at ?? now;
  const timed = steps.filter((step) => step.started_at !== null);
  const time = axis(timed.flatMap((step) => [step.started_at, end(step)]));
  const first = steps[0]?.position ?? total;
  const later = first + PAGE < total;
  return [
    h(
      ".timeline.steps",
      timed.length > 0 && time.scale,
      steps.map((step) => row(page, step, time, end(step))),
    ),
    pager(
      `${count(first + 1)}–${count(first + steps.length)} of ${count(total)}`,
      ["First", first > PAGE && { steps: 0 }],
      ["Earlier", first > 0 && { steps: Math.max(0, first - PAGE) }],
      ["Later", later && { steps: first + PAGE }],
      ["Latest", at("steps") && { steps: null }],
    ),
  ];
}

function row(page, step, { track, bar }, end) {
  const { position, name, error, tries, usage, started_at } = step;
  const status = step.status === "running" && page.task.ended_at ? "cut_off" : step.status;
  const key = `${page.task.id} ${position} ${name}`;
  const toggle = () => redraw(opened.delete(key) || opened.add(key));
  const timed = started_at !== null;
  return h(
    ".step",
    { key, class: status },
    h(
      "button.lane",
      { type: "button", "aria-expanded": String(opened.has(key)), onclick: toggle },
      h(
        "span.label",
        line("span.name", name),
        status !== "succeeded" && badge(status),
        tries > 1 && h("span.badge.retrying", plural(tries, "try", "tries")),
      ),
      track(timed && bar("work", started_at, end)),
      h("span.cost", cost(usage)),
      h("span.time", timed && duration(end - started_at)),
    ),
    error && prose(error, "p.step-error"),
    opened.has(key) &&
      h(
        ".step-body",
        status === "succeeded" && value({ id: page.task.id, of: "step", position }),
        h(
          ".pager",
          h("span", `Position ${position}`, timed && ` · began ${instant(started_at)}`),
          retryFromButton(page, step),
        ),
      ),
  );
}
