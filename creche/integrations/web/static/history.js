// A task's history, and the part of it that says what was asked and answered.

import { at, changed, replace } from "./address.js";
import { h } from "./dom.js";
import { watch, whileActive } from "./feeds.js";
import { loaded, pager, prose, section } from "./parts.js";
import { clock, instant, spaced } from "./words.js";

export function historyTab({ task }) {
  const feed = watch("history", { id: task.id, before: at("events"), progress: at("progress") });
  const onchange = ({ target }) =>
    replace(changed({ progress: target.checked ? "1" : null, events: null }));
  const box = h("input", { type: "checkbox", checked: Boolean(at("progress")), onchange });
  return section(
    "History",
    h("label", box, " Show progress"),
    loaded(feed, (data) => events(data, "events")),
  );
}

export function talk({ task }) {
  const feed = watch("history", { id: task.id, talk: "1", before: at("talk") }, whileActive(task));
  const shown = feed.error || feed.data?.events.length > 0;
  return (
    shown &&
    section(
      "Asked and answered",
      null,
      loaded(feed, (data) => events(data, "talk")),
    )
  );
}

/** `place` is the field of the address that holds the page. */
function events({ events, more }, place) {
  const event = ({ cursor, at, kind, attempt, detail }) =>
    h(
      "li.event",
      { key: cursor, class: kind },
      h("time", { title: instant(at) }, clock(at)),
      h("span.kind", spaced(kind), attempt > 1 && h("small", ` attempt ${attempt}`)),
      prose(detail, detail?.includes("\n") ? "pre" : "p"),
    );
  return [
    pager(
      null,
      ["Earlier", more && { [place]: events[0].cursor }],
      ["Latest", at(place) && { [place]: null }],
    ),
    h("ol.events", events.map(event)),
  ];
}
