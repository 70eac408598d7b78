// Requests to the server. Each has a time limit.

import { redraw } from "./redraw.js";
import { forgetToken, token } from "./token.js";
import { SECOND } from "./words.js";

export const TIMEOUT = 10 * SECOND;
/** For a search, an audit, a download, or a cancel that waits out the settlement grace. */
export const LONG_TIMEOUT = 90 * SECOND;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** No answer came from creche, so an action may or may not have been done. */
export class Unreachable extends Error {}

/** Whether the server has refused the last token that it was given. */
export let tokenRefused = false;

export function query(path, fields = {}) {
  const given = Object.entries(fields).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export async function request(url, { body, timeout = TIMEOUT, signal, read = "json" } = {}) {
  const [abort, sent] = [new AbortController(), token()];
  const timer = setTimeout(() => abort.abort(), timeout);
  signal?.addEventListener("abort", () => abort.abort());
  try {
    const response = await fetch(`api/${url}`, {
      method: body ? "POST" : "GET",
      headers: { authorization: `Bearer ${sent}` },
      body: body && JSON.stringify(body),
      signal: abort.signal,
    });
    if (sent === token()) tokenRefused = response.status === 401;
    if (tokenRefused && sent === token()) {
      forgetToken();
      redraw();
    }
    if (response.ok) return await response[read]();
    // creche refuses in plain text. Anything else is a proxy's own page of errors.
    const own = response.headers.get("content-type")?.startsWith("text/plain");
    if (own && ![502, 504].includes(response.status)) {
      throw new Refusal(await response.text(), response.status);
    }
  } catch (error) {
    if (error instanceof Refusal) throw error;
  } finally {
    clearTimeout(timer);
  }
  throw new Unreachable("Cannot reach the server");
}

export async function download(url, name) {
  const blob = await request(url, { timeout: LONG_TIMEOUT, read: "blob" });
  const link = document.createElement("a");
  // As bytes, so that no browser would ever show it as a page of this origin.
  link.href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" }));
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), LONG_TIMEOUT);
}
