// The notices that their channels have not taken.

import { act, actionButton, confirmed } from "./actions.js";
import { at } from "./address.js";
import { h } from "./dom.js";
import { watch } from "./feeds.js";
import { badge, empty, loaded, pager, soon, table, taskLink, text } from "./parts.js";
import { redeliverButton } from "./task_actions.js";
import { SECOND, count } from "./words.js";

export function noticesView() {
  const list = ({ notices, more, now }) => [
    notices.length
      ? table(
          ["Notice", "State", "Channel", "Failed tries", ""],
          notices.map((notice) => row(notice, now)),
        )
      : empty("No notice is waiting for its channel."),
    pager(
      null,
      ["Oldest", at("after") && { after: null }],
      ["Later", more && { after: notices.at(-1).cursor }],
    ),
  ];
  const feed = watch("notices", { after: at("after") }, { every: 2 * SECOND });
  return h(".sheet", h("h2", "Undelivered notices"), h(".card", loaded(feed, list)));
}

function row(
  { cursor, task, kind, state, text: said, why, channel, session, tries, next_try_at },
  now,
) {
  async function dismiss() {
    const body = [
      h("p", text(said)),
      h("p", "Its session is not told. You can still redeliver it from its task."),
    ];
    if (await confirmed("Dismiss this notice?", body, "Dismiss", { danger: true }))
      await act("dismiss", { id: task });
  }
  return [
    cursor,
    [taskLink(task, said), h("small", text(why))],
    [badge(state), next_try_at && h("small", "next try ", soon(next_try_at, now))],
    [text(channel), h("small", text(session))],
    count(tries),
    kind === "terminal" &&
      h(".buttons", redeliverButton(task), actionButton("Dismiss", task, dismiss)),
  ];
}
