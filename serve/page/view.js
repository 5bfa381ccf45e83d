// A chat as elements.
import { forgotten } from "./chats.js";
import { make } from "./dom.js";
import { markdown } from "./markdown.js";

const ENDINGS = {
  length: "Cut off at the limit on tokens.",
  content_filter: "The guard withheld this answer.",
  stopped: "Stopped.",
};
const PLACES = ["1st", "2nd", "3rd", "4th", "5th", "6th", "7th", "8th"];
const letter = (index) => String.fromCharCode(65 + index);

export const endingOf = (answer) => answer.error ?? ENDINGS[answer.finish];

export function chatView(chat, busy, onRank) {
  const gone = forgotten(chat);
  const note = "The turns above no longer fit the model's context. The developer message is kept.";
  return chat.turns.flatMap((turn) => [
    turnView(turn, turn === chat.turns.at(-1), busy, gone.includes(turn), onRank),
    ...(turn === gone.at(-1) ? [make("p", { className: "cut" }, note)] : []),
  ]);
}

function turnView(turn, isLast, busy, isGone, onRank) {
  const body =
    turn.answers.length > 1 && isLast
      ? comparisonView(turn, busy, onRank)
      : make("div", { className: "answer" }, answerView(turn.answers[turn.chosen]));
  const question = make("p", { className: "question" }, turn.question);
  return make("article", { className: isGone ? "gone" : "", ariaBusy: String(busy && isLast) }, question, body);
}

export function answerView(answer, withSources = true) {
  const ending = endingOf(answer);
  return [
    answer.reasoning_content && folded("Reasoning", answer.reasoning_content),
    ...answer.tool_runs.map((run) => folded(`${run.name} ${JSON.stringify(run.arguments)}`, run.result, "tool")),
    ...markdown(answer.content),
    ending && make("p", { className: answer.error ? "error" : "quiet" }, ending),
    withSources && sourcesView(answer.sources),
  ].filter(Boolean);
}

function sourcesView(sources) {
  const each = ({ index, source, line, text }) => folded(`[${index + 1}] ${source}:${line}`, text, "source");
  return sources.length > 0 && make("div", { className: "sources" }, sources.map(each));
}

function folded(summary, text, className = "") {
  return make("details", { className }, make("summary", {}, summary), make("p", {}, text));
}

// The answers appear together, as their speed would give their models away.
function comparisonView(turn, busy, onRank) {
  if (busy) return make("p", { className: "quiet" }, `Writing ${turn.answers.length} answers…`);
  const areWritten = turn.answers.every((answer) => ["stop", "length"].includes(answer.finish));
  const canRank = !turn.ranked && areWritten && new Set(turn.answers.map((answer) => answer.content)).size > 1;
  const sourcesOf = (answer) => JSON.stringify(answer.sources);
  const shared = turn.answers.every((answer) => sourcesOf(answer) === sourcesOf(turn.answers[0]));
  const cards = turn.answers.map((answer, index) =>
    make(
      "section",
      { className: "card" },
      make("h2", {}, `Answer ${letter(index)}`),
      make("div", { className: "answer" }, answerView(answer, !shared)),
      canRank && placesView(index, turn.answers.length),
      turn.ranked && make("p", { className: "quiet" }, `${PLACES[answer.rank]}, by ${answer.version}`),
    ),
  );
  const onsubmit = (event) => {
    event.preventDefault();
    onRank(turn, [...new FormData(event.target).values()].map(Number));
  };
  return make(
    "form",
    { onsubmit },
    make("div", { className: "cards" }, cards),
    shared && sourcesView(turn.answers[0].sources),
    canRank &&
      make(
        "div",
        { className: "row" },
        make("span", { className: "quiet" }, "Ties are fine. The server stores this conversation for training."),
        make("button", { className: "primary" }, "Save ranking"),
      ),
  );
}

function placesView(index, count) {
  const option = (place, value) =>
    make("label", {}, make("input", { type: "radio", name: letter(index), value, required: true }), place);
  return make("fieldset", { ariaLabel: `Rank of answer ${letter(index)}` }, PLACES.slice(0, count).map(option));
}

export function winRatesView({ rankings, pairs }) {
  const percent = (share) => `${Math.round(100 * share)}%`;
  const line = ({ version, against, win_rate, win_rate_interval: [low, high], rankings: count }) =>
    make("p", {}, `${version} beats ${against} ${percent(win_rate)} of the time (${percent(low)} to ${percent(high)}, from ${count}).`);
  return [make("h2", {}, "Win rates"), make("p", { className: "quiet" }, `Rankings stored: ${rankings}. Intervals are of 95%.`), ...pairs.map(line)];
}
