// Puts the page together: its frame, and the view that the address names.

import { toast } from "./actions.js";
import { at, go, toTask } from "./address.js";
import { auditView } from "./audit.js";
import { capacityView } from "./capacity.js";
import { dashboard } from "./dashboard.js";
import { h, show } from "./dom.js";
import { dropUnwatched, refreshAll, watch } from "./feeds.js";
import { flowsView } from "./flows.js";
import { banners, header, login } from "./frame.js";
import { jobsView } from "./jobs.js";
import { noticesView } from "./notices.js";
import { forgetUnshownQuestions, questionsView } from "./questions.js";
import { drawWith, redraw } from "./redraw.js";
import { taskList } from "./task_list.js";
import { taskPane } from "./task_pane.js";
import { openInNewTab, takeTokenFromAddress, token } from "./token.js";
import { SECOND, legible } from "./words.js";

const VIEWS = new Map([
  ["tasks", ["Tasks", tasksView]],
  ["questions", ["Questions", questionsView]],
  ["flows", ["Flows", flowsView]],
  ["jobs", ["Cron", jobsView]],
  ["hosts", ["Hosts", capacityView]],
  ["notices", ["Notices", noticesView]],
  ["audit", ["Audit", auditView]],
]);

function tasksView(overview) {
  const id = at("task");
  return [dashboard(overview), h(".split", taskList(), id && taskPane(id))];
}

function page() {
  const name = VIEWS.has(at("view")) ? at("view") : "tasks";
  const [label, view] = VIEWS.get(name);
  const overview = watch("overview");
  const chosen = name === "tasks" && at("task");
  const head = chosen && watch("task", { id: chosen, questions: at("questions") }).data;
  const subject = head ? (head.task ?? head.flow).title : label;
  const waiting = overview.data?.questions ? `(${overview.data.questions}) ` : "";
  document.title = legible(`${waiting}${subject} · creche`);
  const classes = [name, chosen && "chosen", overview.old !== null && "stale"].filter(Boolean);
  return [
    header(
      overview,
      [...VIEWS].map(([name, [label]]) => [name, label]),
      name,
    ),
    banners(overview),
    h("main", { key: name, class: classes.map((word) => `is-${word}`).join(" ") }, view(overview)),
    toast(),
  ];
}

/** Choosing a task takes the focus to it, and closing it gives the focus back to its row. */
function follow({ oldURL }) {
  takeTokenFromAddress();
  const before = new URLSearchParams(new URL(oldURL).hash.slice(1)).get("task");
  redraw(() => {
    if (before === (at("task") ?? null)) return;
    const row = before && document.querySelector(`a[data-task="${CSS.escape(before)}"]`);
    (document.querySelector(".pane") ?? row)?.focus({ preventScroll: Boolean(at("task")) });
  });
}

function shortcut(event) {
  const typing = event.target.closest?.("dialog, textarea, select, input:not([type=checkbox])");
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape" && at("task")) go(toTask(null));
  if (event.key === "/") {
    document.querySelector("input[type=search]")?.focus();
    event.preventDefault();
  }
}

takeTokenFromAddress();
drawWith(() => {
  show(document.querySelector("#page"), token() ? page() : login());
  dropUnwatched();
  forgetUnshownQuestions();
});
addEventListener("hashchange", follow);
addEventListener("keydown", shortcut);
addEventListener("click", openInNewTab);
addEventListener("auxclick", openInNewTab);
document.addEventListener("visibilitychange", () => document.hidden || refreshAll());
// Data grows old with no event to say so.
setInterval(() => document.hidden || redraw(), SECOND);
