// The findings of the audit. That of a large ledger runs only when it is asked for.

import { act, actionButton } from "./actions.js";
import { at, changed } from "./address.js";
import { h } from "./dom.js";
import { watch } from "./feeds.js";
import { badge, empty, loaded, pagerByCount, table, taskLink, text } from "./parts.js";
import { MINUTE, SECOND, age, count } from "./words.js";

export function auditView() {
  const start = Number(at("start") ?? 0);
  const feed = watch("audit", { start, code: at("code") }, { every: 3 * SECOND, slow: true });
  const { large, running, at: ranAt, codes = [], now } = feed.data ?? {};
  const row = ({ id, severity, code, title, detail }) => [
    `${id} ${code}`,
    taskLink(id, title),
    badge(severity),
    h("code", code),
    text(detail),
  ];
  const none = () => {
    if (ranAt) return codes.length ? "No findings match." : "The audit found nothing wrong.";
    return running
      ? "The audit is running."
      : "This ledger is large, and the audit reads all of it, so it waits to be asked for.";
  };
  const list = ({ findings, more }) => [
    findings.length
      ? table(["Task or flow", "Severity", "Finding", "Detail"], findings.map(row))
      : empty(none()),
    pagerByCount("start", start, findings.length, more),
  ];
  const since = now - ranAt + (Date.now() - feed.at);
  const label = running ? "Running…" : ranAt ? "Run it again" : "Run the audit";
  const total = codes.reduce((sum, [, n]) => sum + n, 0);
  return h(
    ".sheet",
    h(
      ".sheet-head",
      h("h2", "Audit"),
      large && ranAt && h("span", { class: since > MINUTE ? "old" : "dim" }, `As of ${age(since)} ago`),
      large && actionButton(label, "audit", () => act("run_audit", {}), { idle: running }),
    ),
    total > 0 &&
      h("nav.chips", { "aria-label": "Findings by code" }, [[null, total], ...codes].map(chip)),
    h(".card", loaded(feed, list)),
  );
}

function chip([code, n]) {
  const current = code === (at("code") ?? null) && "true";
  const href = changed({ code, start: null });
  return h("a.chip", { key: code, href, "aria-current": current }, `${code ?? "all"} ${count(n)}`);
}
