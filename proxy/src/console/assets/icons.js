import { svg } from "./dom.js";

const RING = "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18";
const PATHS = {
  inbox: "M3 13h5l2 3h4l2-3h5M3 13l3-8h12l3 8v6H3z",
  calls: "M4 8h15m-4-4 4 4-4 4M20 16H5m4-4-4 4 4 4",
  runs: `${RING}M10 8.5v7l5.5-3.5z`,
  overview: "M4 4v16h16M9 16v-4m4.5 4V7M18 16v-6",
  check: "m5 12.5 4.5 4.5L19 7",
  cross: "M6 6l12 12M18 6 6 18",
  dash: "M7 12h10",
  halt: "M12 3v9M7 6a8 8 0 1 0 10 0",
  undo: "M9 4 4 9l5 5M4 9h10a5.5 5.5 0 0 1 0 11h-3",
  download: "M12 4v11m-5-4 5 5 5-5M5 20h14",
  search: "M11 4a7 7 0 1 0 0 14 7 7 0 0 0 0-14m5 12 4 4",
  mute: "M6 17v-6a6 6 0 0 1 1-3.3M10 5.3A6 6 0 0 1 18 11v2M4 17h13m-7 3.5h4M4 4l16 16",
  theme: `${RING}v18M12 8h8M12 12h9M12 16h8`,
  keys: "M3 6h18v12H3zM7 10h.01M12 10h.01M17 10h.01M8 14h8",
  leave: "M10 4H5v16h5m5-12 4 4-4 4m4-4H10",
  alert: `${RING}M12 8v5m0 3h.01`,
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function icon(name) {
  return svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
}
