// What the page shows is all in the fragment of its address, so links, Back and reload work.

import { redraw } from "./redraw.js";

/** The keys that belong to the chosen task, and go when another is chosen. */
const OF_TASK = [
  "task",
  "tab",
  "steps",
  "events",
  "talk",
  "members",
  "progress",
  "questions",
  "files",
];

const fields = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const at = (name) => fields()[name] || undefined;

/** A link to just these fields. */
export function only(given) {
  const kept = Object.entries(given).filter(([, value]) => (value ?? "") !== "");
  return `#${new URLSearchParams(kept)}`;
}

/** A link to this page with some fields changed. A null one is taken out. */
export const changed = (changes) => only({ ...fields(), ...changes });

/** A link to a task, or with null to none. In the list, it keeps the filters. */
export function toTask(id, more = {}) {
  const cleared = Object.fromEntries(OF_TASK.map((name) => [name, null]));
  return at("view") ? only({ task: id, ...more }) : changed({ ...cleared, task: id, ...more });
}

export function go(link) {
  location.hash = link;
}

/** Like `go`, but Back passes over it. */
export function replace(link) {
  history.replaceState(null, "", link);
  redraw();
}
