// Arguments, a result or a step's value, as an outline in which text keeps its line breaks.

import { actionButton } from "./actions.js";
import { download, query } from "./api.js";
import { h } from "./dom.js";
import { watch } from "./feeds.js";
import { loaded, text } from "./parts.js";

/** A value may have thousands of lines, so it is described once. */
const outlines = new WeakMap();

/** It is fetched once for each `version`. */
export function value(which, version) {
  const name = `${which.id.slice(-8)}-${which.of}${which.position ?? ""}.json`;
  const save = () => download(query("whole_value", which), name);
  return loaded(watch("value", which, { every: Infinity, version }), (data) => {
    if (!outlines.has(data))
      outlines.set(data, h(".value", { tabindex: "0" }, data.lines.map(line)));
    return [
      outlines.get(data),
      data.cut &&
        h(".pager", h("span", "This is only its start."), actionButton("Download all", name, save)),
    ];
  });
}

function line([depth, key, kind, words]) {
  return h(
    ".entry",
    { style: `--depth: ${Math.min(depth, 10)}` },
    key !== null && h("span.key", typeof key === "number" ? `[${key}]` : text(key)),
    h("span.prose", { class: kind, dir: "auto" }, words),
  );
}
