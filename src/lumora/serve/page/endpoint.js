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

function curl(url, data, keyless) {
  return [
    `curl ${quoted(url)}`,
    ...(keyless ? [] : ['-H "Authorization: Bearer $LUMORA_API_KEY"']),
    "-H 'Content-Type: application/json'",
    `-d ${data}`,
  ].join(" \\\n  ");
}

function textCommand({ kind, name }, url, keyless) {
  const [route, fields] =
    kind === "language"
      ? ["chat/completions", { messages: [{ role: "user", content: "Hello" }], max_tokens: 64 }]
      : ["embeddings", { input: "Hello" }];
  const body = quoted(JSON.stringify({ model: name, ...fields }));
  return curl(`${url.replace(/\/(v1|v2\/models\/[^/]+\/infer)$/, "")}/v1/${route}`, body, keyless);
}

function tensorCommand(deployment, url, keyless) {
  const inputs = deployment.inputs.map(({ name, datatype, shape }) => {
    return { name, datatype, shape: shape.map((length) => (length < 0 ? 1 : length)) };
  });
  const listed = inputs.every((input) => size(input.shape) <= MAX_LISTED_VALUES);
  for (const input of inputs) input.data = Array(listed ? size(input.shape) : 1).fill(one(input));
  if (listed) return curl(url, quoted(JSON.stringify({ inputs })), keyless);
  const fill = `python3 -c ${quoted(FILL)} \\\n  ${quoted(JSON.stringify(inputs))}`;
  return `${fill} |\n${curl(url, "@-", keyless)}`;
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
  const example = ["language", "encoder"].includes(deployment.kind) ? textCommand : tensorCommand;
  const title = service.keyless ? "Try it" : "Try it (set LUMORA_API_KEY)";
  const command = example(deployment, url, service.keyless);
  return [copyable("URL", url, "URL"), copyable(title, command, "command")];
}
