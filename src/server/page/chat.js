const element = (id) => document.getElementById(id);
const whole = (number) => Math.round(number).toLocaleString("en");

// The chat lives in the tab's session storage: it survives a reload, and is gone when the tab closes.
const storageKey = "pergola-chat-v1";
const settings = ["system", "thinking", "temperature", "key"];
const saved = JSON.parse(sessionStorage.getItem(storageKey) ?? "{}");
let turns = saved.turns ?? [];
let running = null;
const pictureTypes = ["image/png", "image/jpeg", "image/webp", "image/gif"];

function save() {
  const values = Object.fromEntries(settings.map((id) => [id, element(id).value]));
  const store = (kept) => sessionStorage.setItem(storageKey, JSON.stringify({ turns: kept, ...values }));
  try {
    store(turns);
  } catch {
    // The storage holds a few megabytes. Past that only the words survive a reload.
    store(turns.map(({ pictures = [], ...turn }) => ({ ...turn, content: "[picture]\n".repeat(pictures.length) + turn.content })));
  }
}

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (element("key").value) headers.Authorization = `Bearer ${element("key").value}`;
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("This server needs its API key. Enter it in Settings.");
  throw new Error((await response.json()).error.message);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection to the server was lost.");
}

function describe({ timings, progress, finish }) {
  if (!timings?.predicted_n) {
    return progress ? `Reading the prompt: ${whole(progress.processed)} of ${whole(progress.total)} tokens` : "";
  }
  const figures = [
    `${whole(timings.predicted_n)} tokens`,
    `${whole(timings.predicted_per_second)} tok/s`,
    `${whole(timings.cache_n)} of ${whole(timings.cache_n + timings.prompt_n)} prompt tokens cached`,
  ];
  if (timings.draft_n) figures.push(`${whole(timings.draft_n_accepted)} of ${whole(timings.draft_n)} drafts accepted`);
  if (finish === "length") figures.push("cut off at the limit");
  if (finish === "stopped") figures.push("stopped");
  return figures.join(" · ");
}

function keepingScroll(change) {
  const scroller = element("scroller");
  const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 80;
  change();
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

function copyOnClick(button, text) {
  button.hidden = !navigator.clipboard;
  button.onclick = () => navigator.clipboard.writeText(text());
}

class ReplyView {
  constructor(turn) {
    this.turn = turn;
    this.node = element("reply").content.firstElementChild.cloneNode(true);
    this.part = (selector) => this.node.querySelector(selector);
    this.shown = "";
    this.part(".regenerate").onclick = regenerate;
    copyOnClick(this.part(".copy"), () => turn.content);
    element("turns").append(this.node);
  }

  // Tokens arrive faster than a screen can show them, so one drawing runs at a time and then catches up.
  async update() {
    this.stale = true;
    if (this.drawing) return;
    this.drawing = true;
    while (this.stale) {
      this.stale = false;
      await this.draw();
      await new Promise((resolve) => setTimeout(resolve, 50));
    }
    this.drawing = false;
  }

  async draw() {
    const { content, reasoning, problem } = this.turn;
    const busy = running?.turn === this.turn;
    const html = content === this.shown ? null : await this.markdown(content);
    keepingScroll(() => {
      if (content !== this.shown) this.showAnswer(content, html);
      this.part("details").hidden = !reasoning;
      this.part("summary").textContent = busy && !content ? "Thinking…" : "Thinking";
      this.part(".reasoning").textContent = reasoning;
      this.part(".problem").hidden = !problem;
      this.part(".problem").textContent = problem ?? "";
      this.part(".figures").textContent = describe(this.turn);
      this.node.ariaBusy = busy;
    });
  }

  async markdown(text) {
    try {
      return (await (await call("markdown", { text })).json()).html;
    } catch {
      return null; // Too long, or the server is gone: the answer is shown as it was written.
    }
  }

  showAnswer(content, html) {
    const answer = this.part(".answer");
    this.shown = content;
    answer.classList.toggle("plain", html === null);
    if (html === null) return answer.replaceChildren(content);
    answer.innerHTML = html; // The server has made the model's own HTML, pictures and script links plain text.
    for (const link of answer.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
    for (const block of answer.querySelectorAll("pre")) {
      const button = Object.assign(document.createElement("button"), { textContent: "Copy" });
      copyOnClick(button, () => block.firstChild.textContent);
      block.append(button);
    }
  }
}

const pictureNode = (src, alt) => Object.assign(new Image(), { src, alt });

async function attach(file) {
  if (!pictureTypes.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF picture.`);
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve) => (reader.onloadend = resolve));
  const picture = pictureNode(reader.result, `Remove ${file.name}`);
  await picture.decode().catch(() => Promise.reject(new Error(`${file.name} is damaged.`)));
  const button = Object.assign(document.createElement("button"), { title: picture.alt, onclick: () => button.remove() });
  button.append(picture);
  element("attached").append(button);
}

async function takeFiles(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  element("refused").hidden = true;
  for (const file of [...files]) {
    await attach(file).catch(({ message }) => Object.assign(element("refused"), { hidden: false, textContent: message }));
  }
  element("text").focus();
}

function show(turn) {
  if (turn.role === "assistant") return new ReplyView(turn).update();
  const node = Object.assign(document.createElement("div"), { className: "question", textContent: turn.content });
  const pictures = Object.assign(document.createElement("div"), { className: "pictures" });
  pictures.append(...(turn.pictures ?? []).map((src) => pictureNode(src, "Attached picture")));
  node.prepend(pictures);
  element("turns").append(node);
}

function contentOf({ content, pictures }) {
  if (!pictures?.length) return content;
  return [...pictures.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: content }];
}

function chatRequest() {
  const messages = turns
    .map((turn) => ({ role: turn.role, content: contentOf(turn), reasoning_content: turn.reasoning }))
    .filter((message) => message.content);
  if (element("system").value) messages.unshift({ role: "system", content: element("system").value });
  const request = { model: element("model").value, messages, stream: true, timings_per_token: true, return_progress: true };
  if (element("thinking").value) request.enable_thinking = element("thinking").value === "on";
  if (element("temperature").value) request.temperature = element("temperature").valueAsNumber;
  return request;
}

function setRunning(value) {
  running = value;
  element("send").hidden = Boolean(running);
  element("stop").hidden = !running;
}

async function answer() {
  const request = chatRequest();
  const turn = { role: "assistant", content: "", reasoning: "" };
  turns.push(turn);
  setRunning({ turn, controller: new AbortController() });
  const view = new ReplyView(turn);
  view.update();
  element("scroller").scrollTop = element("scroller").scrollHeight;
  try {
    for await (const chunk of chunksOf(await call("v1/chat/completions", request, running.controller.signal))) {
      const choice = chunk.choices[0];
      turn.content += choice?.delta.content ?? "";
      turn.reasoning += choice?.delta.reasoning_content ?? "";
      turn.finish ??= choice?.finish_reason;
      turn.timings = chunk.timings ?? turn.timings;
      turn.progress = chunk.prompt_progress;
      view.update();
    }
  } catch (error) {
    if (error.name === "AbortError") turn.finish = "stopped";
    else turn.problem = error.message;
  }
  setRunning(null);
  view.update();
  save();
}

function regenerate() {
  if (running) return;
  turns.pop();
  element("turns").lastElementChild.remove();
  answer();
}

async function listModels() {
  try {
    const { data } = await (await call("v1/models")).json();
    const loaded = data.find((model) => model.status.value === "loaded");
    element("model").replaceChildren(...data.map((model) => new Option(model.id, model.id, false, model === loaded)));
    element("welcome").textContent = loaded
      ? `${loaded.id}, with room for ${whole(loaded.meta.n_ctx)} tokens. Ask it something.`
      : "No model is loaded yet. Your message will wait for the one chosen above.";
  } catch (error) {
    element("welcome").textContent = error.message;
  }
}

element("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = element("text").value;
  const pictures = [...element("attached").querySelectorAll("img")].map((picture) => picture.src);
  if (running || !(content.trim() || pictures.length)) return;
  element("attached").replaceChildren();
  element("refused").hidden = true;
  element("text").value = "";
  turns.push({ role: "user", content, pictures });
  show(turns.at(-1));
  answer();
};

element("text").onkeydown = (event) => {
  if (event.key === "Escape") running?.controller.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  element("composer").requestSubmit();
};

// An office program copies text with a picture of it, and the text is what is meant.
document.onpaste = (event) => {
  if (!event.clipboardData.types.includes("text/rtf")) takeFiles(event, event.clipboardData);
};
document.ondrop = (event) => takeFiles(event, event.dataTransfer);
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};

element("stop").onclick = () => running?.controller.abort();

element("clear").onclick = () => {
  running?.controller.abort();
  turns = [];
  element("turns").replaceChildren();
  element("text").focus();
  save();
};

for (const id of settings) {
  element(id).value = saved[id] ?? "";
  element(id).addEventListener("change", save);
}
element("key").addEventListener("change", listModels);
turns.forEach(show);
listModels();
