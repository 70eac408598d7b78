// Reads a JSON Schema as the shape of a form.

/**
 * The shape of `schema`, within the document `root`. Its `kind` is one of: null, boolean, choice,
 * string, integer, number, object, array, union, or json for whatever a form cannot hold.
 */
export function shapeOf(schema, root) {
  const whole = resolved(schema, root);
  const options = alternatives(whole, root);
  if (options.length > 1) return { kind: "union", schema: whole, options };
  return { kind: kindOf(options[0]), schema: { ...options[0], ...described(whole) } };
}

const described = ({ description }) => (description ? { description } : {});

function resolved(schema, root) {
  if (typeof schema !== "object" || schema === null) return {};
  const { $ref, ...rest } = schema;
  if (typeof $ref !== "string") return schema;
  const name = $ref.replace("#/$defs/", "");
  return { title: name.split(".").at(-1), ...root.$defs?.[name], ...rest };
}

function alternatives(schema, root) {
  const listed = schema.anyOf ?? schema.oneOf;
  if (listed?.length) return listed.flatMap((each) => alternatives(resolved(each, root), root));
  const several = Array.isArray(schema.type) && schema.type.length && !schema["x-choices"];
  return several ? schema.type.map((type) => ({ ...schema, type })) : [schema];
}

function kindOf(schema) {
  if (schema["x-choices"]) return "choice";
  if (schema.type === "object") return schema.properties ? "object" : "json";
  if (schema.type === "array") return schema.items && !schema.prefixItems ? "array" : "json";
  return ["null", "boolean", "string", "integer", "number"].includes(schema.type)
    ? schema.type
    : "json";
}

/** A short name for one option of a union. */
export function nameOf(schema, root) {
  const { kind } = shapeOf(schema, root);
  if (kind === "object") return schema.title ?? `{${Object.keys(schema.properties).join(", ")}}`;
  const names = {
    null: "nothing",
    boolean: "yes or no",
    choice: "one of a list",
    string: schema.format ?? "text",
    integer: "a whole number",
    number: "a number",
    array: "a list",
    json: "JSON",
  };
  return names[kind];
}
