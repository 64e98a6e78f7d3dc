// How to call a deployment: its URL, and a command to paste into a shell.

import { html, setText } from "./dom.js";

const MAX_LISTED_VALUES = 64;
const COPIED_MS = 1500;

// Input names come from the uploaded file, so they must reach the shell as text too.
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const size = (shape) => shape.reduce((product, length) => product * length, 1);
// Ones, because 0 is a poor example of a size, a mask or a divisor.
const one = (input) => (input.datatype === "BOOL" ? true : 1);

// Lists the values of a request that would be too long to read.
const FILL = `import json, math, sys
inputs = json.loads(sys.argv[1])
for each in inputs: each["data"] *= math.prod(each["shape"])
print(json.dumps({"inputs": inputs}))`;

// By a model's first route that is listed here: its path, and the fields of a request.
const EXAMPLES = {
  "chat/completions": [
    "/v1/chat/completions",
    { messages: [{ role: "user", content: "Hello" }], max_tokens: 64 },
  ],
  completions: ["/v1/completions", { prompt: "Hello", max_tokens: 64 }],
  embeddings: ["/v1/embeddings", { input: "Hello" }],
  rerank: ["/v1/rerank", { query: "a pet", documents: ["a bridge", "a cat"] }],
  classify: ["/classify", { input: "Hello" }],
  "audio/transcriptions": ["/v1/audio/transcriptions"],
};

const json = (data) => ["-H 'Content-Type: application/json'", `-d ${data}`];

function curl(url, options, keyless) {
  const key = keyless ? [] : ['-H "Authorization: Bearer $LUMORA_API_KEY"'];
  return [`curl ${quoted(url)}`, ...key, ...options].join(" \\\n  ");
}

function routeCommand({ kind, name }, route, url, keyless) {
  const [path, fields] = EXAMPLES[route];
  const target = url.replace(/\/(v1|classify|v2\/models\/[^/]+\/infer)$/, "") + path;
  if (kind === "speech") {
    const form = [`--form-string ${quoted(`model=${name}`)}`, "-F file=@speech.wav"];
    return curl(target, form, keyless);
  }
  if (kind !== "classifier") {
    return curl(target, json(quoted(JSON.stringify({ model: name, ...fields }))), keyless);
  }
  // A photo is too large for an argument, so the body is piped in.
  const start = JSON.stringify({ model: name, input: "data:image/jpeg;base64," }).slice(0, -2);
  const body = `{ printf %s ${quoted(start)}; base64 < photo.jpg | tr -d '\\n'; echo '"}'; }`;
  return `${body} |\n${curl(target, json("@-"), keyless)}`;
}

function tensorCommand(deployment, url, keyless) {
  const inputs = deployment.inputs.map(({ name, datatype, shape }) => {
    return { name, datatype, shape: shape.map((length) => (length < 0 ? 1 : length)) };
  });
  const listed = inputs.every((input) => size(input.shape) <= MAX_LISTED_VALUES);
  for (const input of inputs) input.data = Array(listed ? size(input.shape) : 1).fill(one(input));
  if (listed) return curl(url, json(quoted(JSON.stringify({ inputs }))), keyless);
  const fill = `python3 -c ${quoted(FILL)} \\\n  ${quoted(JSON.stringify(inputs))}`;
  return `${fill} |\n${curl(url, json("@-"), keyless)}`;
}

function copyable(title, text, kind) {
  const block = html("pre", { class: kind }, text);
  const button = html("button", { "aria-label": `Copy the ${kind}` }, "Copy");
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(text);
      setText(button, "Copied");
    } catch {
      // Over plain HTTP, only a page from this machine has a clipboard.
      getSelection().selectAllChildren(block);
      setText(button, "Selected");
    }
    setTimeout(() => setText(button, "Copy"), COPIED_MS);
  });
  return html("div", { class: "copyable" }, html("h4", {}, title), button, block);
}

export function endpoint(deployment, service) {
  const url = new URL(deployment.url, location.href).href;
  const route = deployment.routes.find((name) => name in EXAMPLES);
  const title = service.keyless ? "Try it" : "Try it (set LUMORA_API_KEY)";
  const command = route
    ? routeCommand(deployment, route, url, service.keyless)
    : tensorCommand(deployment, url, service.keyless);
  return [copyable("URL", url, "URL"), copyable(title, command, "command")];
}
