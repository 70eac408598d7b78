// Keeps the rows of the list in their places while the operator is aiming at one.
//
// Their contents stay live. A row that has the focus stays even after it has left the page.

import { redraw } from "./redraw.js";
import { SECOND } from "./words.js";

const HOLD = 3 * SECOND;

let heldUntil = 0;
let shown = { feed: null, rows: [] };

export function holdStill(event) {
  heldUntil = Date.now() + HOLD;
  if (!event) redraw(); // the keyboard has moved the list's stop for Tab
}

const isHeld = () => Date.now() < heldUntil || document.querySelector(".rows:active") !== null;
const hasFocus = (task) =>
  document.activeElement?.closest(".row")?.lastChild.dataset.task === task.id;

/** The rows that must be refreshed even if they have left the page. */
export function idsOnScreen() {
  return shown.rows.filter((task) => isHeld() || hasFocus(task)).map((task) => task.id);
}

/** The rows to show, and how many new ones are being kept back. */
export function steady(feed) {
  const { tasks = [], kept = [] } = feed.data ?? {};
  const before = shown.feed === feed ? shown.rows : [];
  const latest = new Map([...kept, ...tasks].map((task) => [task.id, task]));
  const refreshed = before.map((task) => latest.get(task.id) ?? task);
  const staying = refreshed.filter((task) => !tasks.includes(task) && hasFocus(task));
  const inOrder = [...tasks, ...staying].sort((a, b) => b.created_at - a.created_at);
  const rows = isHeld() && before.length ? refreshed : inOrder;
  shown = { feed, rows };
  return { rows, fresh: tasks.filter((task) => !rows.includes(task)).length };
}
