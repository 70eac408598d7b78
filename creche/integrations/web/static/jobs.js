// The cron jobs.

import { act, actionButton, confirmed } from "./actions.js";
import { at, only, toTask } from "./address.js";
import { h } from "./dom.js";
import { watch } from "./feeds.js";
import { badge, empty, loaded, pagerByCount, soon, table, text, when } from "./parts.js";
import { SECOND } from "./words.js";

export function jobsView() {
  const start = Number(at("start") ?? 0);
  const list = ({ jobs, more, now }) => [
    jobs.length
      ? table(
          ["Job", "Schedule", "Next run", "Last run", ""],
          jobs.map((job) => row(job, now)),
        )
      : empty("No cron job is scheduled."),
    pagerByCount("start", start, jobs.length, more),
  ];
  const feed = watch("jobs", { start }, { every: 2 * SECOND });
  return h(".sheet", h("h2", "Cron jobs"), h(".card", loaded(feed, list)));
}

function row(job, now) {
  const { id, owner, scope, definition, paused, next_at, last } = job;
  const [which, key] = [{ id, owner, scope }, JSON.stringify([scope, owner, id])];
  async function runNow() {
    const body = h("p", "It runs once, and its schedule stays as it is.");
    if (await confirmed(["Run “", text(id), "” now?"], body, "Run now"))
      await act("run_job", which);
  }
  const runs = {
    href: only({ session: owner, definition, runtime: "cron" }),
    title: "List its runs",
  };
  return [
    key,
    [h("a.link", runs, text(job.label ?? id)), h("small", text(definition), " · ", text(owner))],
    [h("code", job.expr), h("small", job.tz), job.warning && h("small.problem", job.warning)],
    paused ? badge("paused") : next_at === null ? "never" : soon(next_at, now),
    last
      ? h("a.last", { href: toTask(last.id) }, badge(last.state), when(last.created_at, now))
      : "none",
    h(
      ".buttons",
      actionButton("Run now", key, runNow),
      actionButton(paused ? "Unpause" : "Pause", key, () =>
        act(paused ? "unpause_job" : "pause_job", which),
      ),
    ),
  ];
}
