// Retries the tasks that are ticked, or all that the filters match.

import { act, actionButton, confirmed } from "./actions.js";
import { LONG_TIMEOUT, query, request } from "./api.js";
import { h } from "./dom.js";
import { button, text } from "./parts.js";
import { redraw } from "./redraw.js";
import { count, plural } from "./words.js";

const RETRYABLE = ["failures", "failed", "timed_out", "lost", "blocked", "cancelled"];
const GOES_ON = "Each goes on from its journal as a new task, so finished steps do not run again.";

/** The ticked tasks, by id. They belong to the filters that they were ticked under. */
const ticked = new Map();
let tickedUnder;

export function checkbox(task, tabindex) {
  const onchange = () => {
    if (!ticked.delete(task.id)) ticked.set(task.id, task);
    redraw();
  };
  const label = `Select ${task.title}`;
  return h("input", {
    type: "checkbox",
    "aria-label": label,
    checked: ticked.has(task.id),
    tabindex,
    onchange,
  });
}

export function bulkBar(filters, rows) {
  if (tickedUnder !== JSON.stringify(filters)) ticked.clear();
  tickedUnder = JSON.stringify(filters);
  for (const task of rows) if (!task.retryable) ticked.delete(task.id);
  if (ticked.size) {
    return h(
      ".bulk",
      h("span", `${count(ticked.size)} selected`),
      button("Clear", () => redraw(ticked.clear())),
      actionButton("Retry selected", "", retryTicked, { kind: "primary" }),
    );
  }
  const offered = RETRYABLE.includes(filters.show) && rows.length > 0;
  return (
    offered &&
    h(
      ".bulk",
      h("span"),
      actionButton("Retry all that match", "", () => retryAll(filters)),
    )
  );
}

async function retryTicked() {
  const tasks = [...ticked.values()].sort((a, b) => a.created_at - b.created_at);
  const names = h(
    "ul",
    tasks.map((task) => h("li", text(task.title))),
  );
  if (
    await retry(
      tasks.map((task) => task.id),
      names,
    )
  )
    ticked.clear();
}

async function retryAll(filters) {
  const { ids, kinds, skipped, more } = await request(query("retryable", filters), {
    timeout: LONG_TIMEOUT,
  });
  const left = "retried already, left to a parent, or not run by creche";
  if (!ids.length) throw new Error(`There is nothing to retry: each match is ${left}.`);
  await retry(ids, [
    h(
      "ul",
      kinds.map(([kind, n]) => h("li", `${count(n)} of `, text(kind))),
    ),
    skipped > 0 && h("p", `Skipping ${count(skipped)}: ${left}.`),
    more && h("p", "More match. These are the oldest; repeat this for the rest."),
  ]);
}

async function retry(ids, list) {
  const yes = await confirmed(
    `Retry ${plural(ids.length, "task")}?`,
    [h("p", GOES_ON), list],
    "Retry",
  );
  return yes && act("retry_many", { ids: ids.join(" ") });
}
