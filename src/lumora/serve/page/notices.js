// Shows the result of the user's last action. There is one at a time, and it is always in view.

import { byId, setText } from "./dom.js";

const SUCCESS_MS = 8000;

let current = null;

export function clearNotice() {
  if (!current) return;
  for (const node of current.nodes) setText(node, "");
  clearTimeout(current.timer);
  current = null;
}

function show(node, text, isOutdated) {
  clearNotice();
  setText(node, text);
  current = { nodes: [node], isOutdated };
}

function isInView(node) {
  const { top, bottom, height } = node.getBoundingClientRect();
  return height > 0 && top >= 0 && bottom <= innerHeight;
}

/** The notice goes after a while, or as soon as `isOutdated` holds for the service's state. */
export function reportSuccess(text, isOutdated) {
  show(byId("toast-status"), text, isOutdated);
  current.timer = setTimeout(clearNotice, SUCCESS_MS);
}

/**
 * Shows `error` in `node`, or in the toast where there is none or it is off screen. It stays until
 * the next action. If the service was down, it also goes when the service is back.
 */
export function reportError(error, node = byId("toast-error")) {
  const text = [error.title, error.message].filter(Boolean).join("\n");
  show(node, text, ({ isBack }) => isBack && error.status === 0);
  if (isInView(node)) return;
  setText(byId("toast-error"), text);
  current.nodes.push(byId("toast-error"));
}

export function noticesPanel() {
  byId("dismiss").addEventListener("click", clearNotice);
  return (state) => {
    if (current?.isOutdated(state)) clearNotice();
  };
}
