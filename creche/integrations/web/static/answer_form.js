// The form that answers one question, made from its schema.
//
// Each field gives its own JSON text, so a large integer is never rounded. A field is known by its
// path, as the server's errors write it: $.items[0].name

import { h } from "./dom.js";
import { button, text } from "./parts.js";
import { redraw } from "./redraw.js";
import { nameOf, shapeOf } from "./schema.js";
import { spaced } from "./words.js";

const HINTS = { date: "2030-01-31", "date-time": "2030-01-31T09:00:00+01:00", duration: "PT1H30M" };
const YES_OR_NO = [
  ["true", "Yes"],
  ["false", "No"],
];

export class AnswerForm {
  /** By path: what has been entered, and what is wrong with it. */
  entered = new Map();
  errors = new Map();
  /** The paths that have a field on the screen. */
  paths = new Set();

  constructor(id, schema) {
    this.id = id;
    this.root = schema;
    const { kind, options = [schema], schema: whole } = shapeOf(schema, schema);
    const kinds = options.map((option) => shapeOf(option, schema).kind);
    const untyped = kind === "json" && !whole.type;
    // The commonest answers take one click. A form holds any others that the type allows.
    if (untyped || kinds.includes("boolean"))
      this.quick = [
        ["Approve", "true", "Approved"],
        ["Reject", "false", "Rejected"],
      ];
    else this.quick = kind === "null" ? [["Approve", "null", "Approved"]] : [];
    const rest = options.filter((_, n) => kinds[n] !== "boolean");
    this.rest =
      kind === "null" || !rest.length ? null : this.quick.length ? { anyOf: rest } : schema;
    this.expanded = !this.quick.length;
  }

  view({ idle, closed, status, send }) {
    this.paths.clear();
    const field = this.expanded && this.field(this.rest, "$", "Answer", true);
    const submit = (event) => {
      event.preventDefault();
      if (idle || !field) return;
      this.errors.clear();
      const json = field.json();
      if (this.errors.size) this.showErrors();
      else send(json);
    };
    const onkeydown = (event) =>
      void (event.key === "Enter" && (event.ctrlKey || event.metaKey) && submit(event));
    const quick = ([label, json, done], n) =>
      button(label, () => send(json, done), { idle, kind: n === 0 && !field && "primary" });
    return h(
      "form.answer",
      { onsubmit: submit, onkeydown, novalidate: "" },
      field && h("fieldset", { disabled: closed && "" }, field.view),
      h(
        ".buttons",
        field && h("button.primary", { "aria-disabled": idle && "true" }, "Send"),
        this.quick.map(quick),
        this.rest &&
          !field &&
          button("Another answer", () => redraw((this.expanded = true)), {
            idle: closed,
            kind: "quiet",
          }),
        status,
      ),
    );
  }

  /** Put the server's complaint at the field that it names. False if there is no form. */
  blame(message) {
    if (!this.expanded) return false;
    const [, named = "$", problem = message] = message.match(/ at (\$\S*?):? (.*)/s) ?? [];
    const path = [...this.paths].findLast((path) => isWithin(named, path)) ?? "$";
    this.errors.set(path, path === named ? problem.replace(/^the signal '.*?' /, "") : message);
    this.showErrors();
    return true;
  }

  showErrors() {
    redraw(() => document.querySelector(`[id^="${this.id}"][aria-invalid]`)?.focus());
  }

  /** A field's `view`, and `json`, which gives its text, or undefined if it is left out or wrong. */
  field(schema, path, label, required) {
    const shape = shapeOf(schema, this.root);
    const id = `${this.id}-${encodeURIComponent(path)}`;
    const error = this.errors.get(path);
    this.paths.add(path);
    const place = {
      ...shape,
      path,
      required,
      control: { id, "aria-invalid": error && "true", "aria-describedby": error && `${id}-error` },
      get: (part = "") => this.entered.get(path + part),
      set: (value, part = "") => {
        this.entered.set(path + part, value);
        if (part !== " empty") this.errors.delete(path);
        redraw();
      },
      fail: (message) => void this.errors.set(path, message),
    };
    const { view, json, group } = this[shape.kind](place, label);
    const caption = [text(label), !required && h("small", " optional")];
    const body = [
      shape.schema.description && h("p.hint", text(shape.schema.description)),
      view,
      error && h("p.problem", { id: `${id}-error`, role: "alert" }, text(error)),
    ];
    const top = { key: path, class: path === "$" && "top" };
    return {
      json,
      view: group
        ? h("fieldset.field", top, h("legend", caption), body)
        : h(".field", top, h("label", { for: id }, caption), body),
    };
  }

  null({ required }) {
    return { json: () => (required ? "null" : undefined), group: true };
  }

  boolean(place) {
    return this.choice(place, null, YES_OR_NO);
  }

  choice({ schema, control, get, set, fail, required }, label, given) {
    const options =
      given ?? schema["x-choices"].map((json) => [json, json[0] === '"' ? JSON.parse(json) : json]);
    const chosen = get() ?? (options.length === 1 && required ? options[0][0] : "");
    const json = () => chosen || (required ? fail("Choose one.") : undefined);
    if (options.length > 5 || !required) {
      const option = ([value, words]) => h("option", { key: value, value }, words);
      const oninput = ({ target }) => set(target.value);
      return {
        json,
        view: h("select", control, { value: chosen, oninput }, [["", ""], ...options].map(option)),
      };
    }
    const radio = ([value, words], n) => {
      const state = {
        type: "radio",
        name: control.id,
        checked: value === chosen,
        onchange: () => set(value),
      };
      return h("label.option", h("input", n === 0 && control, state), text(words));
    };
    return { json, group: true, view: h(".options", options.map(radio)) };
  }

  string({ schema, path, control, get, set, fail, required }) {
    const [typed, meantEmpty] = [get() ?? "", get(" empty")];
    const isBlank = !typed.trim();
    const props = { value: typed, dir: "auto", oninput: ({ target }) => set(target.value) };
    const rows = Math.min(12, Math.max(path === "$" ? 3 : 1, typed.split("\n").length));
    const box = {
      type: "checkbox",
      checked: Boolean(meantEmpty),
      onchange: () => set(!meantEmpty, " empty"),
    };
    const offerEmpty =
      isBlank && !schema.format && (meantEmpty !== undefined || this.errors.has(path));
    return {
      view: [
        schema.format
          ? h("input", control, props, { placeholder: HINTS[schema.format] ?? schema.format })
          : h("textarea", control, props, { rows }),
        offerEmpty && h("label.option", h("input", box), "Send it empty"),
      ],
      json() {
        if (!isBlank || meantEmpty) return JSON.stringify(schema.format ? typed.trim() : typed);
        return required ? fail("Enter some text.") : undefined;
      },
    };
  }

  integer(place) {
    return this.typed(place, "input", "Enter a whole number, such as 1200.", (typed) =>
      /^[+-]?\d+$/.test(typed) ? String(BigInt(typed)) : undefined,
    );
  }

  number(place) {
    return this.typed(place, "input", "Enter a number, such as 12.5.", (typed) => {
      if (/^[+-]?\d+$/.test(typed)) return String(BigInt(typed));
      const fits = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(typed) && Number.isFinite(+typed);
      return fits ? String(+typed) : undefined;
    });
  }

  json(place) {
    return this.typed(
      place,
      "textarea.code",
      'Enter JSON, such as {"name": 1} or "text".',
      (typed) => {
        try {
          JSON.parse(typed);
          return typed;
        } catch {
          return undefined;
        }
      },
    );
  }

  /** A field whose text `read` turns into JSON, or into undefined if it cannot. */
  typed({ kind, control, get, set, fail, required }, selector, advice, read) {
    const typed = get() ?? "";
    const props = { value: typed, autocomplete: "off", oninput: ({ target }) => set(target.value) };
    return {
      view: h(selector, control, props, { placeholder: kind === "json" && "JSON" }),
      json: () => (typed.trim() || required ? (read(typed.trim()) ?? fail(advice)) : undefined),
    };
  }

  /** An optional object is left out until it is asked for, which also ends a type's recursion. */
  object({ schema, path, get, set, required }) {
    const included = required || get(" included");
    const fields = Object.entries(included ? schema.properties : {}).map(([name, part]) => [
      name,
      this.field(part, `${path}.${name}`, spaced(name), schema.required?.includes(name) ?? false),
    ]);
    const toggle =
      !required && button(included ? "Leave out" : "Fill in", () => set(!included, " included"));
    return {
      group: true,
      view: [fields.map(([, field]) => field.view), toggle],
      json() {
        const given = fields
          .map(([name, field]) => [name, field.json()])
          .filter(([, json]) => json);
        return included
          ? `{${given.map(([name, json]) => `${JSON.stringify(name)}:${json}`)}}`
          : undefined;
      },
    };
  }

  array({ schema, path, get, set, required }) {
    const length = get(" length") ?? schema.minItems ?? 0;
    const items = Array.from({ length }, (_, n) =>
      this.field(schema.items, `${path}[${n}]`, `Item ${n + 1}`, true),
    );
    const buttons = h(
      ".buttons",
      button("Add an item", () => set(length + 1, " length")),
      length > 0 && button("Remove the last", () => set(length - 1, " length")),
    );
    return {
      group: true,
      view: [items.map((item) => item.view), buttons],
      json: () => (length || required ? `[${items.map((item) => item.json())}]` : undefined),
    };
  }

  /** The operator chooses a kind first. A record that could contain itself starts as nothing. */
  union(place, label) {
    const { options, path, get, set } = place;
    const shapes = options.map((option) => shapeOf(option, this.root));
    const first = (kind) => shapes.findIndex((shape) => shape.kind === kind);
    const mayRecurse = path !== "$" && first("null") >= 0 && first("object") >= 0;
    const usual = mayRecurse ? first("null") : shapes.findIndex(({ kind }) => kind !== "null");
    const index = get(" option") ?? Math.max(0, usual);
    const required = place.required || get(" option") !== undefined;
    const inner = this[shapes[index].kind]({ ...place, ...shapes[index], required }, label);
    const oninput = ({ target }) => {
      for (const key of this.entered.keys()) if (isWithin(key, path)) this.entered.delete(key);
      set(Number(target.value), " option");
    };
    const picker = h(
      "select.kinds",
      { "aria-label": `Kind of ${label}`, value: String(index), oninput },
      options.map((option, n) => h("option", { value: String(n) }, nameOf(option, this.root))),
    );
    return { ...inner, view: [picker, inner.view] };
  }
}

function isWithin(path, outer) {
  return path === outer || path.startsWith(`${outer}.`) || path.startsWith(`${outer}[`);
}
