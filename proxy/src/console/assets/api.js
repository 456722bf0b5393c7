// The JSON API, and who is signed in to it.

/** @import { Session } from "./types.js" */
/** @typedef {Record<string, string | number | null | undefined>} Query */

export class ApiError extends Error {
  /**
   * @param {number} status 0 where nothing answered.
   * @param {string} detail
   */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** @type {Session} */
export const session = { operator: "", role: "viewer", csrf: null };

export async function loadSession() {
  Object.assign(session, await get("/api/session"));
}

export const canAct = () => session.role === "approver";

/**
 * A path with those members of `query` that have a value.
 * @param {string} path
 * @param {Query} query
 */
export function address(path, query) {
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  const search = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  return given.length ? `${path}?${search}` : path;
}

/**
 * @template T
 * @param {string} path
 * @param {RequestInit} [options]
 * @returns {Promise<T>}
 */
async function request(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new ApiError(0, "veda does not answer. Check that it is still running.");
  });
  if (response.ok) return response.json();
  // Without a session, the server answers any page with the sign-in form.
  if (response.status === 401) location.reload();
  const problem = await response.json().catch(() => ({}));
  throw new ApiError(response.status, problem.detail ?? `The server answered ${response.status}.`);
}

/**
 * @template T
 * @param {string} path
 * @param {Query} query
 * @returns {Promise<T>}
 */
export function get(path, query = {}) {
  return request(address(path, query));
}

/**
 * @template T
 * @param {string} path
 * @param {object} body
 * @returns {Promise<T>}
 */
export function post(path, body = {}) {
  const headers = { "Content-Type": "application/json", "Veda-Csrf": session.csrf ?? "" };
  return request(path, { method: "POST", headers, body: JSON.stringify(body) });
}

/**
 * Repeats `work` while the tab is visible, never two at once. A failed round waits for the next.
 * @param {number} seconds
 * @param {() => Promise<unknown>} work
 * @param {AbortSignal} [signal]
 */
export async function poll(seconds, work, signal) {
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
    if (signal?.aborted) return;
    if (document.hidden) continue;
    try {
      await work();
    } catch (error) {
      if (!(error instanceof ApiError)) reportError(error);
    }
  }
}

/**
 * Gives `show` the result of `load`, unless a later load has begun meanwhile.
 * @template T
 * @param {() => Promise<T>} load
 * @param {(result: T) => void} show
 */
export function latest(load, show) {
  let newest = 0;
  return async () => {
    const own = ++newest;
    const result = await load();
    if (own === newest) show(result);
  };
}
