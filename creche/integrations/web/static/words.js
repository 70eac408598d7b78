// Numbers, times and users' text, as people read them.

export const [SECOND, MINUTE, HOUR, DAY] = [1000, 60_000, 3_600_000, 86_400_000];
const UNITS = [
  [DAY, "d"],
  [HOUR, "h"],
  [MINUTE, "m"],
  [SECOND, "s"],
];
// Control characters but for tab and newline, those that override or isolate direction, and those
// that a model reads and a person does not see. Joiners and direction marks are part of writing.
const HIDDEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2060-\u2069\ufeff\u{e0000}-\u{e007f}]/u;
// The one proper use of tag characters is in a flag such as Scotland's.
const FLAG = /\u{1f3f4}[\u{e0061}-\u{e007a}]{5}\u{e007f}/u;
const FLAG_OR_HIDDEN = new RegExp(`(${FLAG.source})|${HIDDEN.source}`, "gu");

/** `text`, with a visible name in place of each character that could hide or reorder others. */
export function legible(text) {
  const name = (char) => `⟨U+${char.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`;
  return text.replaceAll("\r\n", "\n").replace(FLAG_OR_HIDDEN, (char, flag) => flag ?? name(char));
}

export const spaced = (name) => name.replaceAll("_", " ");
export const count = (n) => n.toLocaleString();
export const amount = (n) => n.toLocaleString([], { maximumSignificantDigits: 15 });
export const plural = (n, one, many = `${one}s`) => `${count(n)} ${n === 1 ? one : many}`;
export const ago = (at, now) => (now - at < SECOND ? "just now" : `${age(now - at)} ago`);
export const clock = (at) => new Date(at).toLocaleTimeString([], { hourCycle: "h23" });
export const instant = (at) => new Date(at).toLocaleString([], { hourCycle: "h23" });

/** Milliseconds, in their two largest units. */
export function duration(ms) {
  if (ms < SECOND) return `${Math.max(0, Math.round(ms))}ms`;
  return ms < 10 * SECOND ? `${Math.floor(ms / 100) / 10}s` : age(ms);
}

/** Like `duration`, in whole seconds. */
export function age(ms) {
  if (ms < MINUTE) return `${Math.max(0, Math.floor(ms / SECOND))}s`;
  const [[large, name], [small, smallName]] = UNITS.filter(([size]) => ms >= size);
  const rest = Math.floor((ms % large) / small);
  return `${Math.floor(ms / large)}${name}${rest ? rest + smallName : ""}`;
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(size || 1) / 3));
  return `${+(size / 1000 ** power).toFixed(1)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
