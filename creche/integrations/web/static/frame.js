// What surrounds every view: the header, the warnings about the whole ledger, and the login.

import { act, actionButton, confirmed } from "./actions.js";
import { only } from "./address.js";
import { tokenRefused } from "./api.js";
import { h } from "./dom.js";
import { text } from "./parts.js";
import { redraw } from "./redraw.js";
import { keepToken } from "./token.js";
import { age, plural } from "./words.js";

export function header(overview, views, current) {
  const { directory, questions, notices, hosts, dead } = overview.data ?? {};
  const capped = (n) => n > 0 && (n > 99 ? "99+" : n);
  const pips = {
    questions: [capped(questions), "asking"],
    notices: [capped(notices), "warn"],
    hosts: overview.data && [hosts, dead.length ? "error" : "plain"],
  };
  const tab = ([name, label]) => {
    const [n = false, tone] = pips[name] ?? [];
    const href = only({ view: name === "tasks" ? null : name });
    const pip = n !== false && h("span.pip", { class: tone }, n);
    return h("a", { key: name, href, "aria-current": name === current && "page" }, label, pip);
  };
  const [state, words] = connection(overview);
  return h(
    "header",
    h("h1", h("a", { href: "#" }, "creche")),
    h("nav.tabs", { "aria-label": "Views" }, views.map(tab)),
    h(
      "code.directory",
      { title: directory && `The state directory: ${directory}` },
      text(directory),
    ),
    h("span.connection", { role: "status", class: state }, words),
  );
}

function connection({ data, error, old }) {
  if (error) return ["error", error.status ? "error" : "offline"];
  if (old !== null) return ["warn", "no answer"];
  return data ? ["succeeded", "live"] : ["queued", "connecting"];
}

export function banners({ data, error, old }) {
  const banner = (tone, key, ...body) => h(".banner", { key, class: tone, role: "alert" }, body);
  if (error || old !== null) {
    const since = old !== null && ` What you see is from ${age(old)} ago.`;
    const what = error?.message.replace(/\.$/, "") ?? "The server has not answered";
    return banner(error ? "error" : "warn", "link", h("p", h("b", text(what), "."), since));
  }
  if (!data) return null;
  const died = ({ id, pid, tasks }) =>
    banner(
      "error",
      id,
      h(
        "p",
        h("b", `A host has died (pid ${pid}). `),
        "Nothing is running ",
        h("a.link", { href: only({ host: id }) }, `its ${plural(tasks, "task")}`),
        ".",
      ),
      actionButton("Recover", id, recover),
    );
  if (data.dead.length) return data.dead.map(died);
  const idle = !data.hosts && data.counts.running + data.counts.queued > 0;
  const waiting = "Tasks that creche runs wait until one opens, and answers are saved for them.";
  return idle && banner("warn", "idle", h("p", h("b", "No open host runs tasks. "), waiting));
}

async function recover() {
  const sweep = h(
    "p",
    "This runs a sweep, as any host does when it opens. It stops the processes that dead hosts ",
    "left, queues their resumable tasks, marks the others lost, and prunes what is past retention.",
  );
  if (await confirmed("Recover the tasks of dead hosts?", sweep, "Recover"))
    await act("recover", {});
}

export function login() {
  const onsubmit = (event) => {
    event.preventDefault();
    keepToken(event.target.elements.token.value);
    redraw();
  };
  return h(
    "form.card.login",
    { onsubmit },
    h("h1", "creche"),
    h(
      "label",
      { for: "token" },
      "Enter the token, or the address that ",
      h("code", "creche web"),
      " printed.",
    ),
    h("input", { id: "token", type: "password", autocomplete: "off", required: "", autofocus: "" }),
    tokenRefused && h("p.problem", { role: "alert" }, "The server refused that token."),
    h("button.primary", "Open"),
  );
}
