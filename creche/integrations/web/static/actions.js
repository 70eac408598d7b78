// Confirms an action, carries it out, and says what came of it.

import { LONG_TIMEOUT, Unreachable, request } from "./api.js";
import { h, show } from "./dom.js";
import { refreshAll } from "./feeds.js";
import { button, text } from "./parts.js";
import { redraw } from "./redraw.js";
import { SECOND } from "./words.js";

const underWay = new Set();
let outcome = null;

/** A button for an action on `subject`. It is idle until `perform` has ended. */
export function actionButton(label, subject, perform, options = {}) {
  const key = `${label} ${subject}`;
  async function run(event) {
    if (event.detail > 1) return; // another button may have come under a double click
    underWay.add(key);
    redraw();
    try {
      await perform();
    } catch (error) {
      tell(explained(error), true);
    }
    underWay.delete(key);
    redraw();
  }
  return button(label, run, { ...options, idle: underWay.has(key) || options.idle });
}

/** Post an action, say what came of it, and refresh the page. */
export async function act(path, body) {
  try {
    const answer = await request(path, { body, timeout: LONG_TIMEOUT });
    tell(answer.said);
    return answer;
  } finally {
    await refreshAll();
  }
}

export function explained(error) {
  const unsure = `${error.message}, so it may or may not have been done.`;
  return error instanceof Unreachable ? unsure : error.message;
}

/** A failure stays until it is dismissed. */
function tell(said, failed = false) {
  const told = (outcome = { said, failed });
  if (!failed) setTimeout(() => outcome === told && dismiss(), 8 * SECOND);
  redraw();
}

function dismiss() {
  outcome = null;
  redraw();
}

export function toast() {
  const { said, failed } = outcome ?? {};
  return h(
    ".toasts",
    { "aria-live": "polite" },
    outcome &&
      h(".toast", { class: failed ? "error" : "succeeded" }, text(said), button("Close", dismiss)),
  );
}

/** Ask in a modal dialog. Gives the fields of its form, or null if the operator backs out. */
export function confirmed(title, body, yes, { danger } = {}) {
  const dialog = document.querySelector("dialog");
  return new Promise((resolve) => {
    const close = (fields) => {
      resolve(fields);
      dialog.close();
    };
    const onsubmit = (event) => {
      event.preventDefault();
      close(new FormData(event.target));
    };
    // The second half of a double click may land on the dialog that the first half opened.
    const onclick = (event) => void (event.detail > 1 && event.preventDefault());
    show(dialog);
    show(
      dialog,
      h(
        "form",
        { onsubmit },
        h("h2", { id: "dialog-title" }, title),
        body,
        h(
          ".buttons",
          button("Go back", () => close(null)),
          h("button", { class: danger ? "primary danger" : "primary", onclick }, yes),
        ),
      ),
    );
    dialog.oncancel = () => resolve(null);
    dialog.onclose = () => void (dialog.open || resolve(null));
    dialog.showModal();
  });
}
