// Keeps fresh whatever the page is showing.
//
// A view calls `watch` as it is drawn. A feed is known by its address, so one task's data can never
// stand in for another's. A feed that a drawing did not ask for is stopped and forgotten.

import { LONG_TIMEOUT, TIMEOUT, Unreachable, query, request } from "./api.js";
import { redraw } from "./redraw.js";
import { SECOND } from "./words.js";

const LONGEST_REST = 5 * SECOND;
/** How overdue an answer may be before what is on the page counts as old. */
const PATIENCE = 3 * SECOND;

const feeds = new Map();
let wanted = new Set();

class Feed {
  data;
  error;
  /** When the data came, and when more is expected. */
  at;
  due = Infinity;

  constructor(path, fields, options) {
    Object.assign(this, { path, fields, options });
    this.refresh();
  }

  /** The milliseconds since the data came, if newer should have come by now. */
  get old() {
    const late = this.error || Date.now() > this.due + PATIENCE;
    return this.data && late ? Date.now() - this.at : null;
  }

  stop() {
    clearTimeout(this.timer);
    this.abort?.abort();
  }

  async refresh() {
    this.stop();
    const [{ signal }, began] = [(this.abort = new AbortController()), Date.now()];
    const { slow, more, merge } = this.options;
    try {
      const url = query(this.path, { ...this.fields, ...more?.(this.data) });
      const data = await request(url, { signal, timeout: slow ? LONG_TIMEOUT : TIMEOUT });
      if (signal.aborted) return;
      Object.assign(this, { data: merge?.(this.data, data) ?? data, error: null, at: Date.now() });
    } catch (error) {
      if (signal.aborted) return;
      this.error = error;
      if (error.status === 404) this.data = undefined; // it has been pruned
    }
    this.rest(Date.now() - began);
    redraw();
  }

  /** A slow answer earns a longer rest, so that the page never keeps the ledger busy. */
  rest(took) {
    const { every = SECOND, slow } = this.options;
    const earned = Math.min(10 * took, slow ? 4 * LONGEST_REST : LONGEST_REST);
    let rest = this.data?.again ? 0 : Math.max(every, earned);
    if (this.error) rest = this.error instanceof Unreachable ? SECOND : LONGEST_REST;
    else this.due = Date.now() + rest + (slow ? took : 0);
    if (rest < Infinity) this.timer = setTimeout(() => document.hidden || this.refresh(), rest);
  }
}

/**
 * The feed of `path` with these fields.
 *
 * every:   the least rest in milliseconds. With Infinity it is fetched once.
 * slow:    it may read the whole ledger.
 * more:    gives, from the last data, further fields that do not make it another feed.
 * merge:   makes the data from the last data and an answer. With `again`, more is fetched at once.
 * version: when this changes, it is fetched afresh and the old data stays meanwhile.
 */
export function watch(path, fields = {}, options = {}) {
  const key = query(path, fields);
  wanted.add(key);
  if (!feeds.has(key)) feeds.set(key, new Feed(path, fields, options));
  const feed = feeds.get(key);
  const outdated = feed.options.version !== options.version;
  feed.options = options;
  if (outdated) feed.refresh();
  return feed;
}

/** The options of a feed that changes only while its task is active. */
export function whileActive(task, every = SECOND) {
  return { every: task.active ? every : Infinity, version: task.state };
}

/** Call after each drawing. */
export function dropUnwatched() {
  for (const [key, feed] of feeds) {
    if (wanted.has(key)) continue;
    feed.stop();
    feeds.delete(key);
  }
  wanted = new Set();
}

export function refreshAll() {
  const isLive = (feed) => feed.options.every !== Infinity || feed.error || feed.data?.again;
  const live = [...feeds.values()].filter(isLive);
  return Promise.all(live.map((feed) => feed.refresh()));
}
