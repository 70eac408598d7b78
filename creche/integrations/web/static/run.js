// What a task was given, what it did, and what it gave.

import { h } from "./dom.js";
import { talk } from "./history.js";
import { files, stream } from "./output.js";
import { prose, section } from "./parts.js";
import { steps } from "./steps.js";
import { usage } from "./usage.js";
import { value } from "./value.js";

export function runTab(page) {
  const { task, request, has_result, facts, revision } = page;
  return [
    has_result && section("Result", null, value({ id: task.id, of: "result" })),
    usage(page),
    h(
      ".given",
      request && section("Request", null, h(".value", { tabindex: "0" }, prose(request))),
      // A debounced task takes new arguments until it starts.
      facts.definition &&
        section(
          "Arguments",
          null,
          value({ id: task.id, of: "arguments" }, task.started_at ?? revision),
        ),
    ),
    facts.definition && [steps(page), stream(page), talk(page), files(page)],
  ];
}
