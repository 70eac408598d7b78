// The small pieces that every view is made of.

import { changed, toTask } from "./address.js";
import { h } from "./dom.js";
import { age, ago, count, instant, spaced } from "./words.js";

/** The rows in a page, as the server has it. */
export const PAGE = 50;

/** Users' text, in its own direction and with no effect on the text around it. */
export const text = (words) => h("bdi", words);
export const line = (selector, words) =>
  h(`${selector}.line`, { dir: "auto", title: words }, words);
export const prose = (words, selector = "p") => h(`${selector}.prose`, { dir: "auto" }, words);

export const badge = (state) => h("span.badge", { class: state }, spaced(state));
export const empty = (...words) => h("p.empty", words);
export const when = (at, now) => h("time", { title: instant(at) }, ago(at, now));
export const soon = (at, now) =>
  h("time", { title: instant(at) }, at > now ? `in ${age(at - now)}` : `due ${ago(at, now)}`);
export const taskLink = (id, words = id.slice(-8)) =>
  h("a.link", { href: toTask(id) }, text(words));

export const section = (title, aside, ...body) =>
  h(
    "section.part",
    { key: title, "aria-label": title },
    h(".part-head", h("h3", title), aside),
    body,
  );

/** A button that ignores clicks while `idle`, and unlike a disabled one keeps the focus. */
export const button = (label, onclick, { kind, idle, ...props } = {}) =>
  h(
    "button",
    { key: label, type: "button", class: kind, "aria-disabled": idle && "true", ...props },
    { onclick: (event) => void (idle || onclick(event)) },
    label,
  );

export const table = (heads, rows) =>
  h(
    "table",
    h(
      "thead",
      h(
        "tr",
        heads.map((head) => h("th", { scope: "col" }, head)),
      ),
    ),
    h(
      "tbody",
      rows.map(([key, ...cells]) =>
        h(
          "tr",
          { key },
          cells.map((cell, n) => h("td", { "data-head": heads[n] }, cell)),
        ),
      ),
    ),
  );

/** Links to other pages. Each is a label, and the changes to the address or a false value. */
export function pager(note, ...links) {
  const live = links.filter(([, changes]) => changes);
  const link = ([label, changes]) => h("a.button", { key: label, href: changed(changes) }, label);
  return (
    live.length > 0 && h("nav.pager", { "aria-label": "Pages" }, h("span", note), live.map(link))
  );
}

/** A pager for a list whose place, counted from 0, is in the address under `name`. */
export function pagerByCount(name, start, shown, more) {
  return pager(
    shown > 0 && `${count(start + 1)}–${count(start + shown)}`,
    ["Previous", start > 0 && { [name]: Math.max(0, start - PAGE) }],
    ["Next", more && { [name]: start + PAGE }],
  );
}

/** What `view` makes of a feed's data; or that it is loading, has failed, or is old. */
export function loaded(feed, view) {
  if (!feed.data) {
    return feed.error
      ? h("p.empty.problem", { role: "alert" }, text(feed.error.message))
      : h("p.empty.loading", "Loading…");
  }
  return [oldMark(feed), view(feed.data)];
}

export function oldMark({ old, error }) {
  const why = error?.status && [": ", text(error.message)];
  return old !== null && h("p.old", `As of ${age(old)} ago`, why);
}
