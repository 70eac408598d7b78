// A task's stream as it grows, and its files.

import { actionButton } from "./actions.js";
import { at } from "./address.js";
import { download, query } from "./api.js";
import { h } from "./dom.js";
import { watch, whileActive } from "./feeds.js";
import { loaded, pagerByCount, prose, section, text } from "./parts.js";
import { SECOND, bytes, legible } from "./words.js";

/** How much of the end of a stream stays on the page. */
const [CHARACTERS, PASSAGES] = [200_000, 500];
const COLOURS = /\x1b\[[0-9;]*m/g;

export function stream({ task }) {
  const options = {
    ...whileActive(task, SECOND / 2),
    more: (data) => ({ after: data?.cursor }),
    merge,
  };
  const feed = watch("stream", { id: task.id }, options);
  if (!feed.error && !feed.data?.passages.length) return null;
  const save = () =>
    download(query("whole_stream", { id: task.id }), `${task.short_id}-stream.jsonl`);
  const view = ({ passages, cut }) => [
    // It is laid out from the bottom, so it follows new text unless it has been scrolled up.
    h(".value.stream", { tabindex: "0" }, h("", passages.map(passage))),
    cut &&
      h(".pager", h("span", "This is only its end."), actionButton("Download all", task.id, save)),
  ];
  return section("Stream", null, loaded(feed, view));
}

function passage({ number, step, text: words }) {
  return h(
    ".passage",
    { key: number },
    step && h("small", text(step)),
    prose(words.replace(COLOURS, "").replace(/\r\n?/g, "\n")),
  );
}

function merge(before, { passages: added, cursor, again }) {
  let { passages = [], cut = false, count = 0 } = before ?? {};
  for (const { step, restart, text } of added) {
    passages = restart ? passages.filter((each) => each.step !== step) : [...passages];
    const goesOn = passages.length > 0 && passages.at(-1).step === step;
    const last = goesOn ? passages.pop() : { number: count++, step, text: "" };
    passages.push({ ...last, text: last.text + text });
  }
  let room = CHARACTERS;
  const kept = [];
  for (const each of passages.toReversed()) {
    cut ||= each.text.length > room || kept.length === PASSAGES;
    if (room <= 0 || kept.length === PASSAGES) break;
    kept.unshift({ ...each, text: each.text.slice(-room) });
    room -= each.text.length;
  }
  return { passages: kept, cut, count, cursor, again };
}

export function files({ task }) {
  const start = Number(at("files") ?? 0);
  const feed = watch("files", { id: task.id, start }, whileActive(task, 3 * SECOND));
  if (!feed.error && !start && !feed.data?.files.length) return null;
  const file = ({ name, path, size }) => {
    const save = () =>
      download(query("file", { id: task.id, path }), legible(name.split("/").at(-1)));
    const button = actionButton("Download", name, save, { "aria-label": `Download ${name}` });
    return h("li.file", { key: path }, h("code", text(name)), h("span.dim", bytes(size)), button);
  };
  const view = ({ files, more }) => [
    h("ol", files.map(file)),
    pagerByCount("files", start, files.length, more),
  ];
  return section("Files", null, loaded(feed, view));
}
