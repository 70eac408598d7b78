// The token is kept for this tab alone, and never in a cookie or in a link.

import { at, changed, replace } from "./address.js";

const KEY = `creche token ${location.pathname}`;

export const token = () => sessionStorage.getItem(KEY);
export const forgetToken = () => sessionStorage.removeItem(KEY);

export function keepToken(typed) {
  // A whole address may be pasted. A token has no spaces, so one that shows was a plus sign.
  const text = typed
    .trim()
    .replace(/^.*[#&]token=([^&]*).*$/, "$1")
    .replaceAll(" ", "+");
  sessionStorage.setItem(KEY, encodeURI(text));
}

export function takeTokenFromAddress() {
  if (!at("token")) return;
  keepToken(at("token"));
  replace(changed({ token: null }));
}

/** A tab that a link opens starts with no storage. One that a script opens gets a copy of ours. */
export function openInNewTab(event) {
  const link = event.target.closest?.("a[href^='#']");
  const modified = event.ctrlKey || event.metaKey || event.shiftKey;
  if (!link || !(event.button === 1 || (event.button === 0 && modified))) return;
  const tab = window.open(link.href);
  if (!tab) return;
  tab.opener = null;
  event.preventDefault();
}
