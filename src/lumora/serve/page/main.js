// Polls the service, asks for a key when it wants one, and hands its state to each panel.

import * as api from "./api.js";
import { chatPanel } from "./chat.js";
import { deploymentsPanel } from "./deployments.js";
import { byId, ignoreStrayDoubleClicks, setText } from "./dom.js";
import { clearNotice, noticesPanel } from "./notices.js";
import { uploadPanel } from "./upload.js";
import { usagePanel } from "./usage.js";

const POLL_MS = 2000;

// A panel is set up with a way to ask for fresh state, and returns the function that shows it.
const panels = [noticesPanel, deploymentsPanel, chatPanel, uploadPanel, usagePanel].map((setUp) => {
  return setUp(refresh);
});
let timer;
let latest = 0;
// The panels only ever hold one key's chat, usage and uploads. For another key, the page reloads.
let owner = null;

const keyHasChanged = () => owner !== null && owner.key !== api.currentKey();

async function refresh() {
  clearTimeout(timer);
  const pollNumber = ++latest;
  // This also covers a page that the browser's Back button brings back after a change of key.
  if (keyHasChanged()) hideDashboard();
  try {
    const service = await api.request("GET", "api/service");
    const { deployments } = await api.request("GET", "api/deployments");
    if (pollNumber !== latest) return;
    if (owner && (keyHasChanged() || owner.name !== service.key)) return reloadPage();
    owner = { key: api.currentKey(), name: service.key };
    show({ service, deployments, isBack: byId("trouble").textContent !== "" });
  } catch (error) {
    if (pollNumber !== latest) return;
    if (error.status === 401) return owner ? reloadPage() : askForKey(api.hasKey());
    showServiceError(`${error.message.replace(/\.$/, "")}. This page keeps trying.`);
  }
  if (!document.hidden) timer = setTimeout(refresh, POLL_MS);
}

function hideDashboard() {
  clearNotice();
  setText(byId("caller"), "");
  byId("forget-key").hidden = byId("dashboard").hidden = true;
}

/** Only call this when the service has just answered: the browser's error page never retries. */
function reloadPage() {
  hideDashboard();
  location.reload();
}

function showServiceError(text) {
  setText(byId("trouble"), text);
  byId("dashboard").classList.toggle("stale", text !== "");
}

function show(state) {
  const { version, keyless, key } = state.service;
  const signingIn = !byId("sign-in").hidden;
  showServiceError("");
  setText(byId("version"), version);
  setText(byId("caller"), keyless ? "No key needed" : `Key: ${key}`);
  byId("forget-key").hidden = keyless;
  byId("sign-in").hidden = true;
  byId("dashboard").hidden = false;
  for (const panel of panels) panel(state);
  if (signingIn) {
    byId("key").value = "";
    byId("deployments-title").focus();
  }
}

function askForKey(refused) {
  api.forgetKey();
  showServiceError("");
  if (refused) setText(byId("key-error"), "The service does not know this key.");
  byId("sign-in").hidden = false;
  byId("key").focus();
  byId("key").select();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  // No header can carry other characters, and the failure would look like a service that is down.
  const sendable = /^[ -~]+$/.test(key);
  setText(byId("key-error"), sendable ? "" : "A key has only ASCII letters, digits and signs.");
  if (!sendable) return;
  api.storeKey(key);
  refresh();
});

byId("forget-key").addEventListener("click", () => {
  api.forgetKey();
  refresh();
});

document.addEventListener("visibilitychange", () => {
  if (!document.hidden) refresh();
});

ignoreStrayDoubleClicks();
refresh();
