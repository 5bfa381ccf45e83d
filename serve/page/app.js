// What the page's controls do.
import { blankAnswer, json, streamAnswer } from "./api.js";
import * as chats from "./chats.js";
import { byId, make } from "./dom.js";
import { answerView, chatView, endingOf, winRatesView } from "./view.js";

const SEARCHES = { vote: "Majority vote", best_of: "Best of 8", tree: "Tree search" };
const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"];
const [talk, message, options] = [byId("talk"), byId("message"), byId("options").elements];

let chat = chats.loadChat(localStorage.getItem("open")) ?? chats.newChat();
let running = null; // The AbortController of the answers that are being written.
let server = { versions: [] };

// Wraps a handler, so that what goes wrong is shown.
const shown = (action) => async (...given) => {
  byId("notice").textContent = "";
  try {
    await action(...given);
  } catch (error) {
    byId("notice").textContent = error.message;
  }
};

function draw() {
  talk.replaceChildren(...chatView(chat, Boolean(running), shown(rank)));
  talk.lastElementChild?.scrollIntoView(Boolean(talk.querySelector("fieldset")));
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  byId("again").hidden = Boolean(running) || !chat.turns.length;
  byId("status").textContent = running ? "Writing…" : "";
}

function drawGrowing(answer) {
  const following = talk.scrollHeight - talk.scrollTop - talk.clientHeight < 80;
  talk.querySelector("article:last-child > .answer")?.replaceChildren(...answerView(answer));
  if (following) talk.scrollTop = talk.scrollHeight;
}

function open(next) {
  running?.abort();
  [chat, running] = [next, null];
  draw();
  message.focus();
  localStorage.setItem("open", chat.id);
}

function requestsFor(turn, count) {
  const given = NUMBERS.filter((name) => options[name].value !== "");
  const body = {
    ...Object.fromEntries(given.map((name) => [name, Number(options[name].value)])),
    ...(options.search.value && { search: { method: options.search.value }, tool_choice: "none" }),
    messages: chats.messagesOf(turn.developer, chats.history(chat), turn.question),
    truncation: "auto",
  };
  const models = shuffled(count > 1 && options.across.checked ? server.versions : [options.model.value]);
  const each = (_, index) => ({
    ...body,
    model: models[index % models.length],
    ...("seed" in body && { seed: body.seed + index }),
  });
  return shuffled(Array.from({ length: count }, each));
}

function shuffled(items) {
  return items.map((item) => [Math.random(), item]).sort(([a], [b]) => a - b).map(([, item]) => item);
}

// `replaced` is the turn that is being regenerated. It comes back if nothing is written.
async function ask(question, replaced) {
  const [asked, mine] = [chat, new AbortController()];
  const compared = Math.min(Math.max(Math.round(options.count.value), 2), 8);
  const count = server.feedback && byId("compare").checked ? compared : 1;
  const answers = Array.from({ length: count }, blankAnswer);
  const turn = { id: chats.newId(), question, developer: options.developer.value, answers, chosen: 0 };
  asked.turns.push(turn);
  running = mine;
  draw();
  const requests = requestsFor(turn, count);
  turn.tool_choice = requests[0].tool_choice;
  const write = (body, index) =>
    streamAnswer(body, answers[index], mine.signal, () => running === mine && drawGrowing(answers[0])).catch((error) =>
      Object.assign(answers[index], mine.signal.aborted ? { finish: "stopped" } : { error: error.message }),
    );
  const isLost = () => replaced?.answers[replaced.chosen].content && !answers.some((answer) => answer.content);
  const keep = () => chats.saveTurn(asked.id, isLost() ? replaced : turn, replaced);
  addEventListener("pagehide", keep);
  await Promise.all(requests.map(write));
  removeEventListener("pagehide", keep);
  let saved = asked;
  try {
    saved = keep();
  } finally {
    if (running === mine) open(saved);
  }
  if (isLost()) throw new Error(`The earlier answer is kept. ${endingOf(answers[0]) ?? "The new one was empty."}`);
}

async function rank(turn, ranks) {
  const ranked = chat;
  const seen = chats.history(ranked).slice(chats.forgotten(ranked).length);
  const [sources] = turn.answers.map((answer) => answer.sources).sort((a, b) => b.length - a.length);
  await json("feedback", {
    id: turn.id,
    messages: chats.messagesOf(turn.developer, seen, turn.question),
    passages: server.retrieval ? sources.map((source) => source.text) : null,
    tool_choice: turn.tool_choice,
    answers: turn.answers.map(({ content, reasoning_content, tool_runs, version, finish }, index) => ({
      ...{ content, reasoning_content, tool_runs, version },
      finish_reason: finish,
      rank: ranks[index],
    })),
  });
  turn.answers.forEach((answer, index) => (answer.rank = ranks[index]));
  Object.assign(turn, { ranked: true, chosen: ranks.indexOf(Math.min(...ranks)) });
  const saved = chats.saveTurn(ranked.id, turn, turn);
  if (chat === ranked && !running) open(saved);
}

async function showChats() {
  const entry = (saved) => {
    const title = saved.turns[0].question.slice(0, 200);
    const choose = () => {
      byId("chats").close();
      if (saved.id !== chat.id) open(saved);
    };
    const remove = () => {
      if (running || !confirm(`Delete "${title}"?`)) return;
      chats.deleteChat(saved.id);
      if (saved.id === chat.id) open(chats.newChat());
      showChats();
    };
    return make("li", {}, make("button", { onclick: choose }, title), make("button", { onclick: remove, ariaLabel: `Delete ${title}` }, "Delete"));
  };
  byId("chat-list").replaceChildren(...chats.savedChats().map(entry));
  if (!byId("chats").open) byId("chats").showModal();
  if (server.feedback) byId("win-rates").replaceChildren(...winRatesView(await json("feedback")));
}

async function connect() {
  let models;
  try {
    [server, { data: models }] = await Promise.all([json("assistant"), json("models")]);
  } catch (error) {
    if (error.status === 401) byId("key").showModal();
    throw error;
  }
  server.versions = models.flatMap((model) => Object.keys(model.versions));
  options.model.replaceChildren(...models.map(({ id }) => new Option(id)));
  options.search.append(...server.search.map((method) => new Option(SEARCHES[method], method)));
  byId("comparing").hidden = !server.feedback;
  for (const [name, value] of Object.entries(JSON.parse(localStorage.getItem("options")) ?? {})) {
    const field = options[name];
    if (field.type === "checkbox") field.checked = value;
    else if (!field.options || [...field.options].some((option) => option.value === value)) field.value = value;
  }
}

function saveOptions() {
  const fields = [...options].filter((field) => field.name);
  const pairs = fields.map((field) => [field.name, field.type === "checkbox" ? field.checked : field.value]);
  localStorage.setItem("options", JSON.stringify(Object.fromEntries(pairs)));
}

byId("composer").onsubmit = shown(async (event) => {
  event.preventDefault();
  if (running || !message.value.trim()) return;
  const question = message.value;
  message.value = "";
  await ask(question);
});
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog[open]")) running?.abort();
};
byId("stop").onclick = () => running?.abort();
byId("again").onclick = shown(() => {
  const replaced = chat.turns.pop();
  return ask(replaced.question, replaced);
});
byId("new").onclick = shown(() => open(chats.newChat()));
byId("show-chats").onclick = shown(showChats);
byId("show-settings").onclick = () => byId("settings").showModal();
byId("options").onchange = shown(saveOptions);
byId("key").onclose = shown(async () => {
  const form = byId("key").firstElementChild;
  if (!form.elements.key.value) return;
  sessionStorage.setItem("key", form.elements.key.value);
  form.reset();
  await connect();
});
// Another tab has gone on with this chat.
onstorage = ({ key, newValue }) => {
  if (running || !newValue || !key.endsWith(chat.id)) return;
  chat = JSON.parse(newValue);
  draw();
};

draw();
shown(connect)();
