// The hosts, their lanes, and the rates that they share.

import { only } from "./address.js";
import { h } from "./dom.js";
import { watch } from "./feeds.js";
import { badge, empty, loaded, soon, table, text, when } from "./parts.js";
import { SECOND, amount, count, duration } from "./words.js";

const listed = (n, filters) => (n ? h("a.link", { href: only(filters) }, count(n)) : "0");
const block = (title, heads, rows, none) =>
  h(
    "section",
    { "aria-label": title },
    h("h2", title),
    h(".card", rows.length ? table(heads, rows) : empty(none)),
  );

export function capacityView() {
  const view = ({ hosts, lanes, rates, usage, now }) => [
    block(
      "Hosts",
      ["Host", "State", "Tasks held", "Runs", "Lanes"],
      hosts.map(host),
      "No host is open.",
    ),
    block(
      "Lanes",
      ["Lane", "Working", "Queued", "Oldest queued", "Hosts"],
      lanes.map((each) => lane(each, now)),
      "No open host serves a lane, and no task waits for a slot.",
    ),
    block(
      "Rates",
      ["Rate", "Limit", "Started", "Waiting", "Held"],
      rates.map((each) => rate(each, now)),
      "No host has named a rate.",
    ),
    block(
      "Usage",
      ["Unit", "Charged to all sessions"],
      Object.entries(usage).map(([unit, n]) => [unit, text(unit), amount(n)]),
      "Nothing has been charged.",
    ),
  ];
  return h(".sheet", loaded(watch("capacity", {}, { every: 2 * SECOND }), view));
}

function host({ host_id, pid, alive, own, tasks_held, definitions, lanes }) {
  return [
    host_id,
    [h("code", host_id.slice(-8)), h("small", `pid ${pid}`, own && " · serves this page")],
    badge(alive ? "open" : "dead"),
    listed(tasks_held, { host: host_id }),
    definitions.length ? text(definitions.join(", ")) : h("span.dim", "no tasks"),
    definitions.length > 0 && text(lanes.join(", ")),
  ];
}

function rate({ name, rate, started, waiting, held_until }, now) {
  const held = held_until > now ? ["by a RetryAfter that ends ", soon(held_until, now)] : "no";
  return [
    name,
    h("b", text(name)),
    `${count(rate.count)} in ${duration(rate.per * SECOND)}`,
    count(started),
    count(waiting),
    held,
  ];
}

function lane({ name, slots, shared, working, queued, oldest_created_at, hosts }, now) {
  return [
    name,
    [h("b", text(name)), shared && h("small", "shared by all hosts")],
    [listed(working, { lane: name, show: "running" }), slots > 0 && ` of ${count(slots)}`],
    listed(queued, { lane: name, show: "active" }),
    oldest_created_at !== null && ["spawned ", when(oldest_created_at, now)],
    hosts.length ? count(hosts.length) : h("span.problem", "none"),
  ];
}
