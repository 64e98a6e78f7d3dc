// The upload form: choose or drop a file, name it, watch it go, and get its URL.

import * as api from "./api.js";
import { byId, setText } from "./dom.js";
import { endpoint } from "./endpoint.js";
import * as format from "./format.js";
import { clearNotice, reportError } from "./notices.js";

const NAME = /^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$/;
const NAME_RULE = "1 to 64 letters, digits, dots, dashes or underscores; first a letter or digit.";

function nameFor(file) {
  const stem = file.name.replace(/\.lumora$/i, "");
  return stem.replace(/[^\w.-]+/g, "-").replace(/^[._-]+|-+$/g, "").slice(0, 64);
}

export function uploadPanel(refresh) {
  const [form, picker, nameField] = ["upload-form", "file", "name"].map(byId);
  let state, transfer, announced;
  let suggestedName = "";

  const chosenName = () => nameField.value.trim();
  const replaced = () => state.deployments.find(({ name }) => name === chosenName());

  const showError = (message) => reportError({ message }, byId("upload-error"));

  function draw() {
    const [file] = picker.files;
    const mayDeploy = state.service.right === "deploy";
    const limit = `up to ${format.bytes(state.service.most_upload_bytes)}`;
    byId("call-only").hidden = mayDeploy;
    form.hidden = !mayDeploy || Boolean(transfer);
    byId("sending").hidden = !transfer;
    setText(byId("file-name"), file?.name ?? "Choose a .lumora file");
    setText(byId("file-size"), file ? format.bytes(file.size) : `or drop it here, ${limit}`);
    setText(byId("deploy"), replaced() ? "Replace" : "Deploy");
    setText(byId("name-hint"), hint(replaced()));
  }

  function hint(old) {
    if (!old) return NAME_RULE;
    if (old.pinned) return `${old.name} is named on the command line, and cannot be replaced.`;
    return `This replaces version ${old.version} of ${old.name}. You can roll back.`;
  }

  function announce(deployment) {
    announced = deployment;
    const text = deployment ? `${deployment.name} is live, as version ${deployment.version}.` : "";
    setText(byId("upload-status"), text);
    byId("uploaded").replaceChildren(...(deployment ? endpoint(deployment, state.service) : []));
  }

  function fileChosen() {
    const [file] = picker.files;
    if (file && ["", suggestedName].includes(nameField.value)) {
      nameField.value = suggestedName = nameFor(file);
    }
    clearNotice();
    announce(null);
    draw();
  }

  /** Starts the form again for a deployment's next version, and asks for its file. */
  function chooseNewVersion(name) {
    if (transfer) return reportError({ message: "Wait for the upload that is under way." });
    form.reset();
    nameField.value = name;
    suggestedName = "";
    fileChosen();
    byId("upload").scrollIntoView({ block: "nearest" });
    byId("deploy").focus();
    picker.click();
  }

  /** What the service would refuse, found before any of a large file is sent. */
  function problem(file) {
    const limit = state.service.most_upload_bytes;
    if (!file) return "Choose a file first.";
    if (file.size > limit) {
      return `The file has ${format.bytes(file.size)}, and the limit is ${format.bytes(limit)}.`;
    }
    if (!NAME.test(chosenName())) return `A name has ${NAME_RULE}`;
    return replaced()?.pinned ? "Choose another name." : "";
  }

  function showProgress(sent, total) {
    const done = sent === total;
    Object.assign(byId("progress"), { max: total, value: sent });
    if (done) byId("progress").removeAttribute("value");
    // Once the service has the whole file, hanging up would not stop it.
    byId("cancel-upload").hidden = done;
    const sending = `Uploading: ${format.bytes(sent)} of ${format.bytes(total)}`;
    setText(byId("progress-text"), done ? "Verifying and compiling…" : sending);
  }

  async function send(event) {
    event.preventDefault();
    const [file] = picker.files;
    announce(null);
    clearNotice();
    if (problem(file)) return showError(problem(file));

    transfer = new AbortController();
    const onProgress = (sent) => showProgress(sent, file.size);
    onProgress(0);
    draw();
    byId("cancel-upload").focus();
    const target = replaced() ?? { name: chosenName() };
    let failure = null;
    try {
      const deployment = await api.upload(target, file, onProgress, transfer.signal);
      await refresh();
      form.reset();
      announce(deployment);
    } catch (error) {
      failure = transfer.signal.aborted ? { message: "The upload was cancelled." } : error;
      refresh();
    }
    transfer = null;
    draw();
    if (failure) reportError(failure, byId("upload-error"));
    // Give back the focus that went with the hidden controls, unless the user has moved on.
    if (document.activeElement.matches("body, #cancel-upload")) {
      (byId("uploaded").querySelector("button") ?? byId("deploy")).focus({ preventScroll: true });
    }
  }

  // The whole page takes a drop: a near miss would otherwise make the browser open the file.
  function drag(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    const open = form.offsetParent !== null;
    byId("drop").classList.toggle("over", open && event.type === "dragover");
    if (!open || event.type !== "drop") return;
    if (event.dataTransfer.files.length !== 1) return showError("Drop one file at a time.");
    picker.files = event.dataTransfer.files;
    fileChosen();
    nameField.focus();
  }

  for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, drag);
  picker.addEventListener("change", fileChosen);
  nameField.addEventListener("input", () => {
    clearNotice();
    draw();
  });
  byId("upload").addEventListener("new-version", (event) => chooseNewVersion(event.detail));
  form.addEventListener("submit", send);
  byId("cancel-upload").addEventListener("click", () => transfer.abort());

  return (latest) => {
    state = latest;
    const live = state.deployments.find(({ name }) => name === announced?.name);
    if (live?.revision !== announced?.revision) announce(null);
    draw();
  };
}
