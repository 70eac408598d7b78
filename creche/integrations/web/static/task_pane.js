// The chosen task or flow: its head, what it needs from the operator, and its tabs.

import { at, changed, only, toTask } from "./address.js";
import { h } from "./dom.js";
import { watch } from "./feeds.js";
import { flowTab } from "./flow_tree.js";
import { historyTab } from "./history.js";
import { badge, loaded, pagerByCount, prose, taskLink, text } from "./parts.js";
import { questionCards } from "./questions.js";
import { runTab } from "./run.js";
import { flowButtons, taskButtons } from "./task_actions.js";
import { budgetButton } from "./usage.js";
import { ago, duration, instant, spaced } from "./words.js";

const TABS = new Map([
  ["run", ["Run", runTab]],
  ["flow", ["Flow", flowTab]],
  ["history", ["History", historyTab]],
]);
const FAILED = ["failed", "timed_out", "lost"];
/** For each fact that the list can be filtered by, the name of that filter. */
const FILTERS = { definition: "definition", session: "session", system: "session", lane: "lane" };

/** It is keyed by the id, so nothing of the last task is left in it, not even how far it scrolled. */
export function taskPane(id) {
  const feed = watch("task", { id, questions: at("questions") });
  return h(
    "article.card.pane",
    { key: id, tabindex: "-1", "aria-label": "The chosen task" },
    h(
      ".crumbs",
      h("a.back", { href: toTask(null) }, "‹ Tasks"),
      feed.data?.task && ancestry(feed.data),
    ),
    loaded(feed, (page) => (page.task ? ofTask(page) : ofFlow(page))),
  );
}

function ancestry({ flow, ancestors }) {
  const crumb = ({ id, title }) => h("a", { key: id, href: toTask(id), title }, text(title));
  return [flow, ...ancestors].filter(Boolean).map(crumb);
}

const heading = ({ state, title }, buttons) =>
  h(".heading", h(".title", badge(state), h("h2", { dir: "auto" }, title)), h(".buttons", buttons));

function ofFlow(page) {
  return [
    heading(page.flow, flowButtons(page)),
    page.account && h(".callout", { class: page.flow.state }, prose(page.account)),
    h("dl.facts", Object.entries(page.facts).map(fact)),
    flowTab(page),
  ];
}

function ofTask(page) {
  const { task, questions, asked, now } = page;
  const current = TABS.has(at("tab")) ? at("tab") : "run";
  const tab = ([name, [label]]) =>
    h("a", { href: changed({ tab: name }), "aria-current": name === current && "page" }, label);
  const start = Number(at("questions") ?? 0);
  return [
    heading(task, taskButtons(page)),
    questionCards(
      task.id,
      start,
      questions.map((question) => ({ ...question, taskId: task.id })),
      now,
    ),
    pagerByCount("questions", start, questions.length, asked > start + questions.length),
    account(page), // below the questions, so that they stay put as it comes and goes
    facts(page),
    h("nav.tabs", { "aria-label": "Parts of the task" }, [...TABS].map(tab)),
    h(".tab", { key: current }, TABS.get(current)[1](page)),
  ];
}

/** Why it failed or waits. The cause comes first, and the traceback after it. */
function account(page) {
  const { task, account, traceback, unconfirmed, unserved, retried_as, progress, has_result } =
    page;
  const died = "Its host has died, so nothing is running it. The next host to sweep recovers it.";
  // Its questions say why it waits, and its result how it ended.
  const evident = task.state === "asking" || has_result;
  const said = task.state === "host_died" ? died : !evident && account;
  const notes = [
    task.active && progress && progress !== said && ["Last progress: ", text(progress)],
    page.paused &&
      task.active &&
      task.state !== "paused" &&
      "It is paused, and waits at its next step.",
    unconfirmed && "Its work may not have stopped.",
    task.active && unserved && "No open host can run this task.",
    retried_as && ["Retried as ", taskLink(retried_as), "."],
  ].filter(Boolean);
  const holding = page.accounts.find(({ short_id }) => short_id === page.held_by);
  if (!said && !notes.length && !holding) return null;
  return h(
    ".callout",
    { class: said && task.state },
    said && prose(said, FAILED.includes(task.state) ? "p.cause" : "p.why"),
    traceback && h("pre.traceback", { tabindex: "0", "aria-label": "Traceback" }, traceback),
    notes.map((note) => h("p.note", note)),
    holding && h(".buttons", budgetButton(holding, { kind: "primary" })),
  );
}

function facts({ task, facts, retry_of, now }) {
  const time = (at) => h("time", { title: instant(at) }, ago(at, now));
  const took = task.started_at !== null && duration((task.ended_at ?? now) - task.started_at);
  const awaited = task.active && facts.delivery === "pending"; // it has nothing to deliver yet
  const all = {
    id: h("code", { title: task.id }, task.short_id),
    ...facts,
    attempt: facts.attempt > 1 && facts.attempt,
    delivery: !awaited && facts.delivery !== "not_applicable" && spaced(facts.delivery),
    "retry of": retry_of && taskLink(retry_of),
    spawned: time(task.created_at),
    [task.active ? "elapsed" : "took"]: took,
  };
  return h("dl.facts", Object.entries(all).map(fact));
}

function fact([name, value]) {
  if (!value) return null;
  const filter = FILTERS[name] && {
    href: only({ [FILTERS[name]]: value }),
    title: "List tasks like it",
  };
  return h(
    "",
    { key: name },
    h("dt", name),
    h("dd", filter ? h("a", filter, text(value)) : text(value)),
  );
}
