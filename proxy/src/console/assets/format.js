// Numbers, times and names, for people.

/** @type {[string, number][]} */
const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

/** @param {number} value */
export const number = (value) => value.toLocaleString("en");

/** @param {number} value */
export const compact = (value) => value.toLocaleString("en", { notation: "compact" });

/**
 * @param {number} amount
 * @param {string} noun
 */
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** @param {string} id */
export const short = (id) => id.slice(0, 13);

/** @param {string} text */
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @param {string} name Such as `would_refuse` or `RUN_STARTED`. */
export const words = (name) => capital(name.toLowerCase().replaceAll("_", " "));

/** @param {number} size */
export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${(size / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  const [unit, size] = UNITS.find(([, size]) => seconds > size && seconds % size === 0) ?? ["s", 1];
  return `${seconds / size} ${unit}`;
}

/** @param {string} time */
export function ago(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  const [unit, size] = UNITS.find(([, size]) => seconds >= size) ?? ["s", 1];
  return size === 1 ? "just now" : `${Math.floor(seconds / size)} ${unit} ago`;
}

/** @param {string | number} time */
export const day = (time) => new Date(time).toLocaleDateString("en", { month: "short", day: "numeric" });

/** @param {string | number} time */
export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");

/** @param {string | number} time */
export const moment = (time) => `${day(time)}, ${clock(time)}`;

/**
 * As `<input type="datetime-local">` holds it.
 * @param {Date} time
 */
export const localInput = (time) =>
  new Date(time.getTime() - time.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
