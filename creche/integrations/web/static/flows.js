// The managed flows.

import { at } from "./address.js";
import { h } from "./dom.js";
import { watch } from "./feeds.js";
import { badge, empty, loaded, pager, table, taskLink, text, when } from "./parts.js";
import { SECOND } from "./words.js";

export function flowsView() {
  const list = ({ flows, more, now }) => {
    const row = ({ id, title, state, owner, note, updated_at }) => [
      id,
      taskLink(id, title),
      badge(state),
      text(note),
      text(owner),
      when(updated_at, now),
    ];
    return [
      flows.length
        ? table(["Goal", "Status", "Step", "Session", "Changed"], flows.map(row))
        : empty("There are no managed flows. A task's own flow is on its page."),
      pager(
        null,
        ["Newest", at("after") && { after: null }],
        ["Older", more && { after: flows.at(-1).id }],
      ),
    ];
  };
  const feed = watch("flows", { after: at("after") }, { every: 2 * SECOND });
  return h(".sheet", h("h2", "Managed flows"), h(".card", loaded(feed, list)));
}
