// The list of tasks, with its filters.

import { at, changed, go, replace, toTask } from "./address.js";
import { bulkBar, checkbox } from "./bulk_retry.js";
import { h } from "./dom.js";
import { watch } from "./feeds.js";
import { badge, empty, line, loaded, pager, text, when } from "./parts.js";
import { holdStill, idsOnScreen, steady } from "./steady_rows.js";
import { duration, plural, spaced } from "./words.js";

const SHOWS = [
  ["", "Any status"],
  ["active", "active"],
  ["running", "running"],
  ["queued", "queued"],
  ["succeeded", "succeeded"],
  ["blocked", "blocked"],
  ["failures", "failed, timed out or lost"],
  ["timed_out", "timed out"],
  ["lost", "lost"],
  ["cancelled", "cancelled"],
];
const RUNTIMES = [["", "Any runtime"], ...["subagent", "acp", "cli", "cron"].map((r) => [r, r])];
const HEADS = Object.entries({
  state: "Status",
  name: "Task",
  kind: "Definition",
  owner: "Session",
  took: "Time",
  age: "Spawned",
  id: "Id",
});
/** The filters that links set, which have no control of their own. */
const CHIPS = ["definition", "session", "lane", "host", "under"];
/** The filters that may read the whole ledger to fill a page. */
const UNINDEXED = ["q", "runtime", "definition", "lane"];

/** What has been typed in the search field and is not yet in the address. */
let typed = null;
let typing;

export function taskList() {
  const filters = Object.fromEntries(["q", "show", "runtime", ...CHIPS].map((n) => [n, at(n)]));
  const feed = watch(
    "tasks",
    { ...filters, after: at("after") },
    { slow: UNINDEXED.some(at), more: () => ({ keep: idsOnScreen().join(" ") }) },
  );
  const { rows, fresh } = steady(feed);
  const stop =
    rows.find((task) => task.id === document.activeElement?.dataset.task) ??
    rows.find((task) => task.id === at("task")) ??
    rows[0];
  const list = ({ now, more, tasks }) => [
    h(
      "ul.rows",
      { onpointermove: holdStill, onpointerdown: holdStill, onkeydown: move },
      rows.map((task) => row(task, now, task === stop)),
    ),
    !rows.length &&
      empty(Object.values(filters).some(Boolean) ? "No tasks match." : "No tasks yet."),
    pager(
      null,
      ["Newest", at("after") && { after: null }],
      ["Older", more && { after: tasks.at(-1).id }],
    ),
  ];
  return h(
    "section.card.list",
    { "aria-label": "Tasks" },
    controls(),
    h(
      ".task.heads",
      { "aria-hidden": "true" },
      HEADS.map(([kind, words]) => h(`span.${kind}`, words)),
    ),
    fresh > 0 && h("p.fresh", plural(fresh, "new task")),
    h(
      ".scroll",
      { key: JSON.stringify(feed.fields), tabindex: "-1" },
      loaded(feed, list),
      !feed.data && feed.error && pager(null, ["Newest", at("after") && { after: null }]),
    ),
    bulkBar(filters, rows),
  );
}

function controls() {
  const select = (name, label, options) => {
    const value = at(name) ?? "";
    const all = options.some(([known]) => known === value)
      ? options
      : [...options, [value, spaced(value)]];
    const oninput = ({ target }) => replaceFilter({ [name]: target.value }, go);
    return h(
      "select",
      { key: name, "aria-label": label, value, oninput },
      all.map(([value, words]) => h("option", { key: value, value }, words)),
    );
  };
  const chip = (name) => {
    const value = ["host", "under"].includes(name) ? at(name).slice(-8) : at(name);
    const href = changed({ [name]: null, after: null });
    return h(
      "a.chip",
      { key: name, href, title: "Remove this filter" },
      `${name}: `,
      text(value),
      " ×",
    );
  };
  return h(
    ".filters",
    { role: "search" },
    h("input", {
      type: "search",
      maxlength: 200,
      autocomplete: "off",
      dir: "auto",
      "aria-label": "Search",
      placeholder: "Search",
      title: "Words in an id, a session, a title, an error or a summary",
      value: typed ?? at("q") ?? "",
      oninput: search,
    }),
    select("show", "Status", SHOWS),
    select("runtime", "Runtime", RUNTIMES),
    CHIPS.some(at) && h(".chips", CHIPS.filter(at).map(chip)),
  );
}

function replaceFilter(changes, how) {
  how(changed({ ...changes, after: null }));
}

function search({ target }) {
  typed = target.value;
  clearTimeout(typing);
  typing = setTimeout(() => {
    if (!at("view")) replaceFilter({ q: typed }, replace);
    typed = null;
  }, 250);
}

/** The list is one stop for Tab. The arrow keys move within it. */
function row(task, now, isStop) {
  const tabindex = isStop ? "0" : "-1";
  const took = task.started_at !== null && duration((task.ended_at ?? now) - task.started_at);
  return h(
    "li.row",
    { key: task.id, class: task.id === at("task") && "current" },
    h("label.pick", task.retryable && checkbox(task, tabindex)),
    h(
      "a.task",
      { href: toTask(task.id), "data-task": task.id, tabindex, onclick: once },
      { "aria-current": task.id === at("task") && "true" },
      badge(task.state),
      line("span.name", task.title),
      line("span.note", task.retried ? `Retried · ${task.note}` : task.note),
      line("span.kind", task.kind),
      line("span.owner", task.owner),
      h("span.took", took),
      h("span.age", when(task.created_at, now)),
      h("code.id", task.short_id),
    ),
  );
}

/** The first half of a double click opens the pane, which may move another row under the second. */
function once(event) {
  if (event.detail > 1) event.preventDefault();
}

function move(event) {
  const row = event.target.closest("li");
  const to = {
    ArrowDown: row.nextSibling,
    j: row.nextSibling,
    ArrowUp: row.previousSibling,
    k: row.previousSibling,
    Home: row.parentNode.firstChild,
    End: row.parentNode.lastChild,
  }[event.key];
  if (!to || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  to.querySelector("a").focus();
  holdStill();
}
