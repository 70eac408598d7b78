// What a task has spent, against each budget over it.

import { act, actionButton, confirmed } from "./actions.js";
import { h } from "./dom.js";
import { section, taskLink, text } from "./parts.js";
import { amount } from "./words.js";

const AMOUNT = String.raw`\s*(\d+|\d{1,3}(,\d{3})+)?(\.\d+)?\s*`;

/** `accounts` has the task's own first, and then that of each ancestor with a budget. */
export function usage({ task, accounts }) {
  const shown = accounts.filter((account) => unitsOf(account).length > 0);
  const block = (account) =>
    h(
      ".account",
      { key: account.id },
      account.id !== task.id &&
        h("p.dim", "Under the budget of ", taskLink(account.id, account.title)),
      h(
        ".meters",
        unitsOf(account).map((unit) => meter(unit, account)),
      ),
      task.active && budgetButton(account),
    );
  return (
    shown.length > 0 &&
    section("Usage", h("span", "with its descendants and retries"), shown.map(block))
  );
}

const unitsOf = ({ usage, budget }) => Object.keys({ ...budget, ...usage });
const own = (amounts, unit) => (Object.hasOwn(amounts, unit) ? amounts[unit] : undefined);

function meter(unit, { usage, budget }) {
  const [spent, cap] = [own(usage, unit) ?? 0, own(budget, unit)];
  const share = spent >= cap ? 1 : spent / cap;
  return h(
    ".meter",
    { key: unit, class: share >= 1 ? "error" : share >= 0.8 ? "warn" : "running" },
    h("span", h("b", amount(spent)), cap !== undefined && ` of ${amount(cap)}`, " ", text(unit)),
    cap !== undefined && h("span.gauge", h("i", { style: `width: ${100 * share}%` })),
  );
}

export function budgetButton(account, options) {
  const label = Object.keys(account.budget).length ? "Change the budget" : "Set a budget";
  return actionButton(label, account.id, () => setBudget(account), options);
}

async function setBudget(account) {
  const units = unitsOf(account);
  const field = (unit, n) =>
    h(
      ".field",
      h(
        "label",
        { for: `cap-${n}` },
        text(unit),
        h("small", ` ${amount(own(account.usage, unit) ?? 0)} spent`),
      ),
      h("input", {
        id: `cap-${n}`,
        name: `cap-${n}`,
        value: own(account.caps, unit) ?? "",
        placeholder: "No cap",
        inputmode: "decimal",
        autocomplete: "off",
        pattern: AMOUNT,
        title: "A number, such as 2.50",
      }),
    );
  const body = [
    h("p", "It caps the task with its descendants. What is spent still counts."),
    units.map(field),
  ];
  const form = await confirmed(["The budget of “", text(account.title), "”"], body, "Save");
  if (!form) return;
  const caps = units.map((unit, n) => [unit, form.get(`cap-${n}`).trim().replaceAll(",", "")]);
  await act("set_budget", {
    id: account.id,
    budget: JSON.stringify(Object.fromEntries(caps.filter(([, cap]) => cap))),
  });
}
