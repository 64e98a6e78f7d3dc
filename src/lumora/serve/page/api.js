// The service's HTTP interface, and the key that goes with each request.

const KEY_ITEM = "lumora-key";
const READ_TIMEOUT_MS = 10_000;
const NO_ANSWER = "The service does not answer.";

let clockOffset = 0;

/** The status is 0 where no answer came. */
export class ServiceError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;
export const keepKey = (key) => sessionStorage.setItem(KEY_ITEM, key);
export const forgetKey = () => sessionStorage.removeItem(KEY_ITEM);

export function authorization() {
  return hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY_ITEM)}` } : {};
}

/** Unix seconds on the service's clock, which dates the usage, and may differ from ours. */
export const now = () => (Date.now() + clockOffset) / 1000;

export const deploymentPath = (name) => `api/deployments/${encodeURIComponent(name)}`;

function result(status, text) {
  if (status === 204) return null;
  let body;
  try {
    body = JSON.parse(text);
  } catch {
    // A proxy's page, for example.
    throw new ServiceError(status, `The service's answer (status ${status}) is not JSON.`);
  }
  if (status < 300) return body;
  throw new ServiceError(status, body?.error ?? `The service answered with status ${status}.`);
}

export async function request(method, path) {
  // A change may have to compile, which takes as long as it takes.
  const signal = method === "GET" ? AbortSignal.timeout(READ_TIMEOUT_MS) : null;
  let response, text;
  try {
    response = await fetch(path, { method, signal, headers: authorization(), cache: "no-store" });
    text = await response.text();
  } catch {
    throw new ServiceError(0, NO_ANSWER);
  }
  clockOffset = Date.parse(response.headers.get("Date")) - Date.now() || 0;
  return result(response.status, text);
}

/** Sends a file, telling `onProgress` the bytes sent so far, which `fetch` cannot do. */
export async function upload(name, file, onProgress, signal) {
  const transfer = new XMLHttpRequest();
  transfer.open("PUT", deploymentPath(name));
  const headers = { ...authorization(), "Content-Type": "application/octet-stream" };
  for (const header of Object.entries(headers)) transfer.setRequestHeader(...header);
  transfer.upload.onprogress = (event) => onProgress(event.loaded);
  signal.addEventListener("abort", () => transfer.abort());
  await new Promise((resolve) => {
    transfer.onloadend = resolve;
    transfer.send(file);
  });
  if (transfer.status === 0) {
    throw new ServiceError(0, "The upload broke off. Check the file and the service.");
  }
  return result(transfer.status, transfer.responseText);
}
