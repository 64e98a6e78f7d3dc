// The list of deployments. Rows are updated in place, so a refresh keeps the focus where it is.

import * as api from "./api.js";
import { byId, confirmed, html, setText } from "./dom.js";
import { endpoint } from "./endpoint.js";
import * as format from "./format.js";
import { clearNotice, reportError, reportSuccess } from "./notices.js";

const TUNING = {
  waiting: "waiting to be tuned",
  running: "being tuned",
  done: "tuned",
  failed: "tuning failed",
};

// Each change describes the deployment as the user saw it, and applies only if it is unchanged.

function rollBack(deployment) {
  const { name, version, previous_version: previous } = deployment;
  return {
    title: `Roll back ${name} to version ${previous}?`,
    text: `Version ${previous} was live before ${version}, and will answer new requests again.`,
    action: "Roll back",
    style: "primary",
    send: () => api.request("POST", api.changePath(deployment, "/rollback")),
    done: `Rolled ${name} back to version ${previous}.`,
    failed: `Could not roll back ${name}`,
  };
}

function activate(deployment, number) {
  const { name, version } = deployment;
  return {
    title: `Make version ${number} of ${name} live?`,
    text: `It will answer new requests in place of version ${version}. You can roll back.`,
    action: "Make live",
    style: "primary",
    send: () => api.request("POST", api.changePath(deployment, `/versions/${number}/activate`)),
    done: `Version ${number} of ${name} is live.`,
    failed: `Could not make version ${number} of ${name} live`,
  };
}

function remove(deployment) {
  const { name } = deployment;
  return {
    title: `Delete ${name}?`,
    text: "Its URL will stop answering, and all its versions are removed. This cannot be undone.",
    action: "Delete",
    style: "primary danger",
    send: () => api.request("DELETE", api.changePath(deployment)),
    done: `Deleted ${name}.`,
    failed: `Could not delete ${name}`,
  };
}

const mayChange = (deployment, service) => !deployment.pinned && service.right === "deploy";

function facts(deployment) {
  const { kind, version, workers, memory, queued, batch, tuning, pinned } = deployment;
  return [
    `Version ${version}`,
    kind !== "function" && kind,
    workers ? format.plural(workers, "worker") : "no worker",
    workers && format.bytes(memory),
    queued && `${format.count(queued)} queued`,
    batch && "batches requests",
    TUNING[tuning],
    pinned && "named on the command line",
  ].filter(Boolean).join(" · ");
}

function listing(title, entries) {
  if (!entries.length) return "";
  const items = entries.flatMap(([term, text]) => [html("dt", {}, term), html("dd", {}, text)]);
  return html("div", {}, html("h4", {}, title), html("dl", {}, ...items));
}

function versionList(deployment, service) {
  if (!deployment.versions.length) return "";
  const control = (number) => {
    if (number === deployment.version) return html("strong", { class: "live" }, "Live");
    if (!mayChange(deployment, service)) return "";
    const label = `Make live: version ${number} of ${deployment.name}`;
    return html("button", { class: "activate", value: number, "aria-label": label }, "Make live");
  };
  const items = deployment.versions.toSorted((a, b) => b.version - a.version).map((each) => {
    const about = `${format.bytes(each.bytes)}, ${format.time(each.created)}`;
    const parts = [html("span", {}, `${each.version}`), html("span", { class: "muted" }, about)];
    return html("div", {}, ...parts, control(each.version));
  });
  return html("div", { class: "versions" }, html("h4", {}, "Versions"), ...items);
}

function details(deployment, service) {
  const tensor = ({ name, datatype, shape }) => {
    const lengths = shape.map((length) => (length < 0 ? "any" : length));
    return [name, `${datatype} [${lengths.join(", ")}]`];
  };
  const listings = [
    listing("Inputs", deployment.inputs.map(tensor)),
    listing("Outputs", deployment.outputs.map(tensor)),
    versionList(deployment, service),
  ];
  return [...endpoint(deployment, service), html("div", { class: "listings" }, ...listings)];
}

function update(row, deployment, service) {
  const part = (selector) => row.querySelector(selector);
  const fixed = !mayChange(deployment, service);
  part(".state").dataset.state = deployment.state;
  setText(part(".state"), deployment.state);
  setText(part(".facts"), facts(deployment));
  setText(part(".error"), deployment.error ?? "");
  part(".roll-back").hidden = fixed || !deployment.can_roll_back;
  part(".new-version").hidden = part(".delete").hidden = fixed;

  // Only a change of version rebuilds these, so that a selection in them lasts.
  const shown = JSON.stringify([deployment.revision, fixed, service.keyless]);
  if (row.dataset.shown === shown) return;
  row.dataset.shown = shown;
  part(".more").replaceChildren(...details(deployment, service));
}

export function deploymentsPanel(refresh) {
  const list = byId("deployment-list");
  const rows = new Map();
  let shown = [];

  const named = (deployments, name) => deployments.find((each) => each.name === name);

  async function applyChange(change, name) {
    const row = rows.get(name);
    if (row.ariaBusy === "true") return;
    clearNotice();
    if (!(await confirmed(change))) return;
    row.ariaBusy = "true";
    try {
      const revision = (await change.send())?.revision;
      const isOutdated = ({ deployments }) => named(deployments, name)?.revision !== revision;
      reportSuccess(change.done, isOutdated);
    } catch ({ status, message }) {
      reportError({ title: change.failed, status, message });
    }
    row.ariaBusy = "false";
    const clicked = document.activeElement;
    await refresh();
    // The button may have gone with the change. The focus then stays as near to it as it can.
    const hasMovedOn = ![clicked, document.body].includes(document.activeElement);
    if (hasMovedOn || clicked.checkVisibility()) return;
    const nearest = row.isConnected ? row.querySelector("summary") : byId("deployments-title");
    nearest.focus({ preventScroll: true });
  }

  function newRow(name) {
    const row = byId("deployment").content.firstElementChild.cloneNode(true);
    setText(row.querySelector("h3"), name);
    row.querySelector(".new-version").ariaLabel = `New version of ${name}`;
    row.querySelector(".roll-back").ariaLabel = `Roll back ${name}`;
    row.querySelector(".delete").ariaLabel = `Delete ${name}`;
    row.addEventListener("click", ({ target }) => {
      const deployment = named(shown, name);
      if (target.matches(".roll-back")) applyChange(rollBack(deployment), name);
      if (target.matches(".activate")) applyChange(activate(deployment, target.value), name);
      if (target.matches(".delete")) applyChange(remove(deployment), name);
      if (target.matches(".new-version")) {
        byId("upload").dispatchEvent(new CustomEvent("new-version", { detail: name }));
      }
    });
    return row;
  }

  return ({ service, deployments }) => {
    shown = deployments;
    const { used, budget } = service.memory;
    setText(byId("memory-text"), `Memory: ${format.bytes(used)} of ${format.bytes(budget)}`);
    Object.assign(byId("memory"), { max: budget, value: used });
    byId("no-deployments").hidden = deployments.length > 0;

    const names = new Set(deployments.map(({ name }) => name));
    for (const [name, row] of rows) {
      if (names.has(name)) continue;
      row.remove();
      rows.delete(name);
    }
    deployments.toSorted((a, b) => a.name.localeCompare(b.name)).forEach((deployment, place) => {
      if (!rows.has(deployment.name)) rows.set(deployment.name, newRow(deployment.name));
      const row = rows.get(deployment.name);
      if (list.children[place] !== row) list.insertBefore(row, list.children[place] ?? null);
      update(row, deployment, service);
    });
  };
}
