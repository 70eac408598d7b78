// A task's flow, or its tree of children, on a time axis.

import { at, only, toTask } from "./address.js";
import { h } from "./dom.js";
import { watch } from "./feeds.js";
import { badge, empty, line, loaded, pager, section } from "./parts.js";
import { axis, cost } from "./timeline.js";
import { SECOND, duration } from "./words.js";

const DEEPEST = 8;

export function flowTab({ task, flow }) {
  const feed = watch("family", { id: (task ?? flow).id, after: at("members") });
  const all =
    feed.data && h("a.link", { href: only({ under: feed.data.root }) }, "List and filter these");
  return section(
    "Flow",
    all,
    loaded(feed, (data) => tree(data, task?.id)),
  );
}

function tree({ tasks, next, now }, chosen) {
  if (!tasks.length) return empty("It has no tasks.");
  const edge = horizon(tasks, now);
  const { scale, track, bar } = axis(
    tasks.flatMap((task) => [task.created_at, task.ended_at ?? edge]),
  );
  const row = ([task, depth]) => {
    const end = task.ended_at ?? edge;
    const [began, waited] = [task.started_at ?? end, Math.min(task.waiting_since ?? end, end)];
    return h(
      "a.lane",
      { key: task.id, class: task.state, href: toTask(task.id, { tab: "flow" }) },
      { "aria-current": task.id === chosen && "true", title: task.note },
      h(
        "span.label",
        { style: `--depth: ${Math.min(depth, DEEPEST)}` },
        line("span.name", task.title),
      ),
      track(
        began > task.created_at && bar("queue", task.created_at, began),
        task.started_at !== null && bar("work", began, waited),
        task.started_at !== null && waited < end && bar("wait", waited, end),
      ),
      h("span.cost", { style: `--depth: ${Math.min(depth, DEEPEST)}` }, cost(task.usage)),
      h("span.extra", badge(task.state)),
      h("span.time", duration((task.ended_at ?? now) - task.created_at)),
    );
  };
  return [
    h(".timeline", scale, inTreeOrder(tasks).map(row)),
    pager(
      "The first failures are on every page.",
      ["First", at("members") && { members: null }],
      ["Later", next && { members: next }],
    ),
  ];
}

/** Where the axis ends. A wait of hours is cut short, or it would leave the work no room. */
function horizon(tasks, now) {
  const first = Math.min(...tasks.map((task) => task.created_at));
  const last = Math.max(...tasks.map((task) => task.ended_at ?? task.waiting_since ?? now));
  return Math.min(now, last + Math.max(SECOND, (last - first) / 4));
}

/** Each task, oldest first, with its depth and followed by its descendants. */
function inTreeOrder(tasks) {
  const known = new Set(tasks.map((task) => task.id));
  const children = Map.groupBy(tasks, (task) => (known.has(task.parent) ? task.parent : null));
  const under = (parent, depth) =>
    (children.get(parent) ?? []).flatMap((task) => [[task, depth], ...under(task.id, depth + 1)]);
  return under(null, 0);
}
