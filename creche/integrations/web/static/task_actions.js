// The buttons of a task or a flow.

import { act, actionButton, confirmed } from "./actions.js";
import { at, go, toTask } from "./address.js";
import { query, request } from "./api.js";
import { h } from "./dom.js";
import { text } from "./parts.js";
import { plural } from "./words.js";

const REDELIVERABLE = ["failed", "delivered", "session_queued", "dismissed"];

const named = (verb, { title }, rest = "?") => [`${verb} “`, text(title), `”${rest}`];

export function taskButtons(page) {
  const { task, facts, paused, controllable } = page;
  const toggle = () => act(paused ? "unpause" : "pause", { id: task.id });
  return [
    task.active && controllable && actionButton(paused ? "Unpause" : "Pause", task.id, toggle),
    task.retryable && actionButton("Retry", task.id, () => retry(page), { kind: "primary" }),
    !task.active && REDELIVERABLE.includes(facts.delivery) && redeliverButton(task.id),
    task.active && actionButton("Cancel", task.id, () => cancel(task), { kind: "danger" }),
  ];
}

export function flowButtons({ flow, open }) {
  async function cancelFlow() {
    const body = h("p", "Its active tasks are cancelled, and it takes no more.");
    const yes = await confirmed(named("Cancel the flow", flow), body, "Cancel the flow", {
      danger: true,
    });
    if (yes) await act("cancel_flow", { id: flow.id });
  }
  return open && actionButton("Cancel", flow.id, cancelFlow, { kind: "danger" });
}

export function redeliverButton(id) {
  const body = h(
    "p",
    "The task does not run again. Whoever has had the notice already gets it twice.",
  );
  return actionButton("Redeliver", id, async () => {
    if (await confirmed("Send the final notice again?", body, "Redeliver"))
      await act("redeliver", { id });
  });
}

export function retryFromButton(page, step) {
  return (
    page.task.retryable &&
    actionButton("Retry from this step", page.task.id, () => retry(page, step))
  );
}

async function cancel(task) {
  const { cancelled, spared, more } = await request(query("descendants", { id: task.id }));
  const least = more ? "At least " : "";
  const body = [
    h("p", "Its work is stopped, and it ends as cancelled."),
    cancelled > 0 &&
      h("p", `${least}${plural(cancelled, "descendant")} will be cancelled with it.`),
    spared > 0 && h("p", `${least}${plural(spared, "detached descendant")} will go on.`),
  ];
  if (await confirmed(named("Cancel", task), body, "Cancel the task", { danger: true })) {
    await act("cancel", { id: task.id });
  }
}

async function retry({ task, unserved }, step) {
  const body = [
    step
      ? h(
          "p",
          "A new task runs ",
          h("b", text(step.name)),
          " again, and each step that ended after it.",
        )
      : h("p", "A new task goes on from this one's journal, so finished steps do not run again."),
    unserved && h("p", "No open host can run it, so it will wait in the queue."),
  ];
  if (!(await confirmed(named("Retry", task), body, "Retry"))) return;
  const chosen = at("task");
  const { id } = await act("retry", { id: task.id, from_step: step && String(step.position) });
  if (at("task") === chosen) go(toTask(id));
}
