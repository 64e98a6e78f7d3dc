// A conversation with one of the language models, through the route that any client would use.

import * as api from "./api.js";
import { byId, html, setChildren, setText } from "./dom.js";

const FOLLOWING_PIXELS = 40;

/** The data of each server-sent event, up to the one that ends the stream. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The answer broke off.");
    const lines = (held + value).split("\n\n");
    held = lines.pop();
    for (const data of lines.map((line) => line.slice("data: ".length))) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}

async function* chunks(model, messages, signal) {
  const response = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { ...api.authorization(), "Content-Type": "application/json" },
    body: JSON.stringify({
      model,
      messages,
      temperature: 0.7,
      stream: true,
      stream_options: { include_usage: true },
    }),
    signal,
  });
  for await (const chunk of response.ok ? events(response) : [await response.json()]) {
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
}

export function chatPanel(refresh) {
  const [log, input, models] = ["chat-log", "chat-input", "chat-model"].map(byId);
  let messages = [];
  let answering = null;

  function setAnswering(controller) {
    answering = controller;
    byId("chat-send").hidden = controller !== null;
    byId("chat-stop").hidden = controller === null;
    log.setAttribute("aria-busy", controller !== null);
    input.focus();
  }

  async function answer(history, reasoning, content) {
    const start = performance.now();
    let first = 0;
    for await (const { choices, usage } of chunks(models.value, history, answering.signal)) {
      first ||= performance.now();
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOWING_PIXELS;
      reasoning.append(choices[0]?.delta.reasoning_content ?? "");
      content.append(choices[0]?.delta.content ?? "");
      if (following) log.scrollTop = log.scrollHeight;
      if (!usage) continue;
      const seconds = [first - start, performance.now() - start].map((x) => (x / 1000).toFixed(2));
      const summary = `${usage.completion_tokens} tokens in ${seconds[1]} s`;
      setText(byId("chat-rate"), `${summary}, the first after ${seconds[0]} s`);
    }
  }

  async function send() {
    const text = input.value.trim();
    if (!text || answering) return;
    const history = messages;
    const [reasoning, content] = [html("p", { class: "muted" }), html("p")];
    const turns = [
      html("div", { class: "user" }, text),
      html("div", { class: "assistant" }, reasoning, content),
    ];
    history.push({ role: "user", content: text });
    log.append(...turns);
    log.scrollTop = log.scrollHeight;
    input.value = "";
    for (const id of ["chat-error", "chat-rate"]) setText(byId(id), "");
    setAnswering(new AbortController());
    try {
      await answer(history, reasoning, content);
    } catch (error) {
      if (error.name !== "AbortError") setText(byId("chat-error"), error.message);
    }
    if (reasoning.textContent || content.textContent) {
      history.push({ role: "assistant", content: content.textContent });
    } else {
      // The question goes back to where it can be changed and sent again.
      history.pop();
      for (const turn of turns) turn.remove();
      if (history === messages) input.value ||= text;
    }
    setAnswering(null);
    refresh();
  }

  byId("chat-form").addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
  byId("chat-stop").addEventListener("click", () => answering.abort());
  byId("chat-clear").addEventListener("click", () => {
    answering?.abort();
    messages = [];
    for (const id of ["chat-log", "chat-error", "chat-rate"]) byId(id).replaceChildren();
  });

  return ({ deployments }) => {
    const names = deployments.filter((x) => x.kind === "language").map((x) => x.name);
    const chosen = models.value;
    setChildren(models, ...names.map((name) => html("option", { value: name }, name)));
    if (names.includes(chosen)) models.value = chosen;
    byId("chat").hidden = names.length === 0;
  };
}
