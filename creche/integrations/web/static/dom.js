// The page is described afresh at each change, and the document is patched to match.
//
// Text reaches it through text nodes alone, so none is ever parsed as markup. An element lives for
// as long as its key does, so focus, typing, scrolling and a half-made click outlast a refresh.

import { legible } from "./words.js";

/** Attributes that a person reads. */
const READ = new Set(["title", "aria-label"]);
/** What each node of the document was last made to match. */
const described = new WeakMap();

class Description {
  props = {};
  children = [];

  constructor(selector) {
    this.selector = selector;
  }
}

/**
 * Describe an element: h("p.note", {key, class, onclick}, "text", child).
 * A null, undefined or false part or attribute is left out.
 */
export function h(selector, ...parts) {
  const element = new Description(selector);
  for (const part of parts.flat(Infinity).filter(present)) {
    if (part instanceof Description) element.children.push(part);
    else if (typeof part === "object") Object.assign(element.props, part);
    else if (part !== "") element.children.push(String(part));
  }
  return element;
}

/** Give `parent` these children. */
export function show(parent, ...children) {
  patchChildren(parent, h("", children).children);
}

function patchChildren(parent, children) {
  const old = [...parent.childNodes];
  const oldKeys = keysOf(old.map((node) => described.get(node) ?? ""));
  const known = new Map(oldKeys.map((key, n) => [key, old[n]]));
  const nodes = keysOf(children).map((key, n) => known.get(key) ?? create(children[n]));
  // What has gone leaves first, since moving a node that stays would take the focus from it.
  const staying = new Set(nodes);
  for (const node of old) if (!staying.has(node)) node.remove();
  let next = parent.firstChild;
  nodes.forEach((node, n) => {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    patch(node, children[n]);
  });
}

/** A child is known by its selector, its `key`, and its place among those that share both. */
function keysOf(children) {
  const seen = new Map();
  return children.map((child) => {
    const kind = typeof child === "string" ? "#" : `${child.selector} ${child.props.key}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    return `${kind} ${seen.get(kind)}`;
  });
}

function create(child) {
  if (typeof child === "string") return document.createTextNode("");
  return document.createElement(child.selector.split(".")[0] || "div");
}

function patch(node, wanted) {
  const before = described.get(node);
  if (before === wanted) return;
  described.set(node, wanted);
  if (typeof wanted === "string") {
    node.data = legible(wanted);
    return;
  }
  const { key, class: more, value, checked, ...props } = wanted.props;
  const classes = [...wanted.selector.split(".").slice(1), more].filter(Boolean).join(" ");
  if (node.className !== classes) node.className = classes;
  for (const name of Object.keys({ ...before?.props, ...props })) {
    const special = ["key", "class", "value", "checked"].includes(name);
    if (!special && before?.props[name] !== props[name]) set(node, name, props[name]);
  }
  patchChildren(node, wanted.children);
  // These two are compared with the node, since the user changes them as well.
  if (value !== undefined && (!before || node.value !== value)) node.value = value;
  if (checked !== undefined) node.checked = checked;
}

function set(node, name, value) {
  if (name.startsWith("on")) node[name] = value || null;
  else if (name === "style")
    node.style.cssText = value || ""; // the policy forbids the attribute
  else if (!present(value)) node.removeAttribute(name);
  else node.setAttribute(name, READ.has(name) ? legible(value) : value);
}

function present(part) {
  return part !== null && part !== undefined && part !== false;
}
