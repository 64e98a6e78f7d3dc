// The service's HTTP interface, and the key that goes with each request.

const KEY_ITEM = "lumora-key";
const READ_TIMEOUT_MS = 10_000;
const GATEWAY_STATUSES = [502, 503, 504];
const NO_ANSWER = "The service does not answer.";

let clockOffset = 0;

/** The status is 0 where no answer came. */
export class ServiceError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const currentKey = () => sessionStorage.getItem(KEY_ITEM);
export const hasKey = () => currentKey() !== null;
export const storeKey = (key) => sessionStorage.setItem(KEY_ITEM, key);
export const forgetKey = () => sessionStorage.removeItem(KEY_ITEM);

function authorization() {
  return hasKey() ? { Authorization: `Bearer ${currentKey()}` } : {};
}

/** Unix seconds on the service's clock, which dates the usage, and may differ from ours. */
export const now = () => (Date.now() + clockOffset) / 1000;

/** The path of a change that the service refuses if `deployment` is no longer as it was shown. */
export function changePath({ name, revision = "none" }, action = "") {
  return `api/deployments/${encodeURIComponent(name)}${action}?if_revision=${revision}`;
}

function parseBody(status, text) {
  if (status === 204) return null;
  let body;
  try {
    body = JSON.parse(text);
  } catch {
    // This is a proxy's own page. It sends one of these statuses when the service is down.
    if (GATEWAY_STATUSES.includes(status)) throw new ServiceError(0, NO_ANSWER);
    throw new ServiceError(status, `The service's answer (status ${status}) is not JSON.`);
  }
  if (status < 300) return body;
  const message = body?.error?.message ?? body?.error; // OpenAI's routes nest theirs.
  throw new ServiceError(status, message ?? `The service answered with status ${status}.`);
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
  return parseBody(response.status, text);
}

/** Posts `body`, and yields the data of each server-sent event of the answer. */
export async function* stream(path, body, signal) {
  // Browsers word a network failure in their own ways, none of them meant for users.
  const failWith = (message) => () => {
    throw new ServiceError(0, message);
  };
  const headers = { ...authorization(), "Content-Type": "application/json" };
  const options = { method: "POST", headers, body: JSON.stringify(body), signal };
  const response = await fetch(path, options).catch(failWith(NO_ANSWER));
  if (!response.ok) parseBody(response.status, await response.text().catch(failWith(NO_ANSWER)));

  const brokeOff = failWith("The answer broke off: the service stopped answering.");
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let partial = ""; ; ) {
    const { done, value } = await reader.read().catch(brokeOff);
    if (done) brokeOff();
    const events = (partial + value).split("\n\n");
    partial = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ServiceError(response.status, chunk.error.message);
      yield chunk;
    }
  }
}

/** Sends a file, telling `onProgress` the bytes sent so far, which `fetch` cannot do. */
export async function upload(deployment, file, onProgress, signal) {
  const transfer = new XMLHttpRequest();
  transfer.open("PUT", changePath(deployment));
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
  return parseBody(transfer.status, transfer.responseText);
}
