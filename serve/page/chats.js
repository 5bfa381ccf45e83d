// Conversations in the browser's storage.
//
// A chat is { id, turns }. A turn is { question, answers, ranked, chosen }: it has several answers
// in a comparison, and `chosen` is the one that the talk goes on from.

const PREFIX = "chat:";

export function newId() {
  return `${Date.now()}-${crypto.getRandomValues(new Uint32Array(1))[0]}`;
}

export const newChat = () => ({ id: newId(), turns: [] });
export const loadChat = (id) => JSON.parse(localStorage.getItem(PREFIX + id));
export const deleteChat = (id) => localStorage.removeItem(PREFIX + id);

// Into the chat as it is stored now, as another tab may have added to it. Gives that chat.
export function saveTurn(id, turn, replaced) {
  const chat = loadChat(id) ?? { id, turns: [] };
  const place = chat.turns.findIndex((each) => [turn.id, replaced?.id].includes(each.id));
  chat.turns[place < 0 ? chat.turns.length : place] = turn;
  localStorage.setItem(PREFIX + id, JSON.stringify(chat));
  return chat;
}

export function savedChats() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  return keys.sort().reverse().map((key) => loadChat(key.slice(PREFIX.length)));
}

// The earlier turns that the model is sent. One that was refused or failed is left out.
export function history(chat) {
  return chat.turns.slice(0, -1).filter((turn) => turn.answers[turn.chosen].content);
}

// Those that did not fit beside the last question. Each is two messages.
export function forgotten(chat) {
  const answers = chat.turns.at(-1)?.answers ?? [];
  return history(chat).slice(0, Math.max(0, ...answers.map((answer) => answer.dropped_messages)) / 2);
}

export function messagesOf(developer, earlier, question) {
  return [
    ...(developer ? [{ role: "developer", content: developer }] : []),
    ...earlier.flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.answers[turn.chosen].content },
    ]),
    { role: "user", content: question },
  ];
}
