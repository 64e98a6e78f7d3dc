// Polls the service, asks for a key when it wants one, and hands its state to each panel.

import * as api from "./api.js";
import { chatPanel } from "./chat.js";
import { deploymentsPanel } from "./deployments.js";
import { byId, setText } from "./dom.js";
import { uploadPanel } from "./upload.js";
import { usagePanel } from "./usage.js";

const POLL_MS = 2000;

// A panel is set up with a way to ask for fresh state, and returns the function that shows it.
const panels = [deploymentsPanel, chatPanel, uploadPanel, usagePanel].map((each) => each(refresh));
let timer;
let latest = 0;

async function refresh() {
  clearTimeout(timer);
  const turn = ++latest;
  try {
    const service = await api.request("GET", "api/service");
    const { deployments } = await api.request("GET", "api/deployments");
    if (turn !== latest) return;
    show({ service, deployments });
  } catch (error) {
    if (turn !== latest) return;
    if (error.status === 401) return askForKey(api.hasKey());
    showTrouble(`${error.message.replace(/\.$/, "")}. This page keeps trying.`);
  }
  if (!document.hidden) timer = setTimeout(refresh, POLL_MS);
}

function showTrouble(text) {
  setText(byId("trouble"), text);
  byId("dashboard").classList.toggle("stale", text !== "");
}

function show(state) {
  const { version, keyless, key } = state.service;
  const signingIn = !byId("sign-in").hidden;
  showTrouble("");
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
  showTrouble("");
  setText(byId("caller"), "");
  if (refused) setText(byId("key-error"), "The service does not know this key.");
  byId("forget-key").hidden = byId("dashboard").hidden = true;
  byId("sign-in").hidden = false;
  byId("key").focus();
  byId("key").select();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  // No header can carry other characters, and the failure would look like a service that is away.
  const sendable = /^[ -~]+$/.test(key);
  setText(byId("key-error"), sendable ? "" : "A key has only ASCII letters, digits and signs.");
  if (!sendable) return;
  api.keepKey(key);
  refresh();
});

byId("forget-key").addEventListener("click", () => {
  api.forgetKey();
  location.reload(); // Nothing that this key saw stays on the page.
});

document.addEventListener("visibilitychange", () => {
  if (!document.hidden) refresh();
});

refresh();
