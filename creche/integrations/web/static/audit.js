// The findings of the audit. That of a large ledger runs only when it is asked for.

import { at } from "./address.js";
import { h } from "./dom.js";
import { watch } from "./feeds.js";
import { badge, button, empty, loaded, pagerByCount, table, taskLink, text } from "./parts.js";
import { redraw } from "./redraw.js";
import { MINUTE, SECOND, age, plural } from "./words.js";

/** How many times the operator has asked for it. */
let runs = 0;

export function auditView() {
  const start = Number(at("start") ?? 0);
  const options = { every: runs ? Infinity : 5 * SECOND, slow: true, version: runs };
  const feed = watch("audit", { start, run: runs ? "1" : null }, options);
  const { large, found } = feed.data ?? {};
  const ran = large && found !== null;
  const row = ({ id, severity, code, title, detail }) => [
    `${id} ${code}`,
    taskLink(id, title),
    badge(severity),
    h("code", code),
    text(detail),
  ];
  const list = ({ findings }) => [
    findings.length > 0 &&
      table(["Task or flow", "Severity", "Finding", "Detail"], findings.map(row)),
    found === 0 && empty("The audit found nothing wrong."),
    found === null &&
      empty("This ledger is large, and the audit reads all of it, so it waits to be asked for."),
    pagerByCount("start", start, findings.length, found > start + findings.length),
  ];
  const since = Date.now() - feed.at;
  return h(
    ".sheet",
    h(
      ".sheet-head",
      h("h2", "Audit"),
      found > 0 && h("span.dim", plural(found, "finding")),
      ran && h("span", { class: since > MINUTE ? "old" : "dim" }, `As of ${age(since)} ago`),
      large && button(ran ? "Run it again" : "Run the audit", () => redraw(runs++)),
    ),
    h(".card", loaded(feed, list)),
  );
}
