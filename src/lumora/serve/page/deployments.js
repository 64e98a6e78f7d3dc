// The list of deployments. Rows are updated in place, so a refresh keeps the focus where it is.

import * as api from "./api.js";
import { byId, confirmed, html, setText } from "./dom.js";
import { endpoint } from "./endpoint.js";
import * as format from "./format.js";

const TUNING = {
  waiting: "waits to be tuned",
  running: "being tuned",
  done: "tuned",
  failed: "tuning failed",
};

const CHANGES = {
  "roll-back": (name) => ({
    title: `Roll back ${name}?`,
    text: "The version before this one will answer new requests.",
    action: "Roll back",
    style: "primary",
    send: () => api.request("POST", `${api.deploymentPath(name)}/rollback`),
    done: ({ version }) => `Rolled ${name} back to version ${version}.`,
  }),
  delete: (name) => ({
    title: `Delete ${name}?`,
    text: "Its URL will stop answering, and all its versions are removed. This cannot be undone.",
    action: "Delete",
    style: "primary danger",
    send: () => api.request("DELETE", api.deploymentPath(name)),
    done: () => `Deleted ${name}.`,
  }),
};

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

function details(deployment, service) {
  const tensor = ({ name, datatype, shape }) => {
    const lengths = shape.map((length) => (length < 0 ? "any" : length));
    return [name, `${datatype} [${lengths.join(", ")}]`];
  };
  const versions = deployment.versions.toSorted((a, b) => b.version - a.version).map((each) => [
    `${each.version}${each.version === deployment.version ? " (live)" : ""}`,
    `${format.bytes(each.bytes)}, ${format.time(each.created)}`,
  ]);
  const listings = [
    listing("Inputs", deployment.inputs.map(tensor)),
    listing("Outputs", deployment.outputs.map(tensor)),
    listing("Versions", versions),
  ];
  return [...endpoint(deployment, service), html("div", { class: "listings" }, ...listings)];
}

function update(row, deployment, service) {
  const part = (selector) => row.querySelector(selector);
  const fixed = deployment.pinned || service.right !== "deploy";
  part(".state").dataset.state = deployment.state;
  setText(part(".state"), deployment.state);
  setText(part(".facts"), facts(deployment));
  setText(part(".error"), deployment.error ?? "");
  part(".roll-back").hidden = fixed || !deployment.can_roll_back;
  part(".delete").hidden = fixed;

  // Only a change of version rebuilds these, so that a selection in them lasts.
  const versions = JSON.stringify([deployment.version, deployment.versions, service.keyless]);
  if (row.dataset.versions === versions) return;
  row.dataset.versions = versions;
  part(".more").replaceChildren(...details(deployment, service));
}

export function deploymentsPanel(refresh) {
  const list = byId("deployment-list");
  const rows = new Map();

  async function carryOut(change, row) {
    if (row.ariaBusy === "true" || !(await confirmed(change))) return;
    setText(byId("deployments-status"), "");
    setText(byId("deployments-error"), "");
    row.ariaBusy = "true";
    try {
      setText(byId("deployments-status"), change.done(await change.send()));
      byId("deployments-title").focus(); // The button may be about to go.
    } catch (error) {
      setText(byId("deployments-error"), error.message);
    }
    row.ariaBusy = "false";
    refresh();
  }

  function newRow(name) {
    const row = byId("deployment").content.firstElementChild.cloneNode(true);
    setText(row.querySelector("h3"), name);
    for (const [kind, describe] of Object.entries(CHANGES)) {
      const change = describe(name);
      const button = row.querySelector(`.${kind}`);
      button.ariaLabel = `${change.action} ${name}`;
      button.addEventListener("click", () => carryOut(change, row));
    }
    return row;
  }

  return ({ service, deployments }) => {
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
