// Open questions, each with a form that answers it and no other.
//
// A click that was meant for one question must never land on another. So a card keeps its place for
// a while after it is answered, here or by anyone else, and the next one goes below it. And a card
// that has just appeared, or has moved up into another's place, takes no answer for a moment.

import { explained } from "./actions.js";
import { at } from "./address.js";
import { AnswerForm } from "./answer_form.js";
import { request } from "./api.js";
import { h } from "./dom.js";
import { refreshAll, watch } from "./feeds.js";
import { empty, loaded, pagerByCount, prose, taskLink, text } from "./parts.js";
import { redraw } from "./redraw.js";
import { SECOND, age, ago } from "./words.js";

/** How long a card takes no answer: when its page opens, and when it comes to an open page. */
const [GLANCE, READING] = [0.6 * SECOND, 2 * SECOND];
/** How long a card is marked as new, and how long a closed one stays. */
const LINGER = 15 * SECOND;

const GONE = "No longer asked: someone answered it, or its wait is over.";
const LEFT = "It has been answered, or has moved to an earlier page.";

/** The cards on the screen, in order, and the page that they belong to. */
let board = null;
let drawn = false;
/** What has been typed, by the id of the question. It outlasts a visit to another page. */
const forms = new Map();

export function questionsView() {
  const start = Number(at("start") ?? 0);
  const list = ({ questions, more, now }) => [
    questionCards(
      "all",
      start,
      questions.map((each) => ({ ...each, taskId: each.task.id })),
      now,
    ),
    !board.cards.length && h(".card", empty("No task is asking anything.")),
    pagerByCount("start", start, questions.length, more),
  ];
  return h(".sheet.narrow", h("h2", "Open questions"), loaded(watch("questions", { start }), list));
}

/** `open` is one page, from `start`, of the questions of `subject`, as of the server's time `now`. */
export function questionCards(subject, start, open, now) {
  const page = `${subject} ${start}`;
  const isFirst = board?.page !== page;
  if (isFirst) board = { page, cards: [] };
  drawn = true;
  const unlisted = new Map(open.map((question) => [question.id, question]));
  const pointedAt = document.querySelector(".questions:hover") !== null;
  let moved = false;
  board.cards = board.cards.filter((card) => {
    const question = unlisted.get(card.question.id);
    unlisted.delete(card.question.id);
    if (!question && !card.closedAt) close(card, start ? LEFT : GONE, now);
    if (!question) card.closedAsOf = Math.min(card.closedAsOf, now);
    // A task that reads an answer only after it is loaded may refuse it then, and ask again.
    if (question && now > card.closedAsOf) {
      const problem = "It is open again. If your answer was refused, the history says why.";
      Object.assign(card, { closedAt: null, closedAsOf: undefined, status: problem });
      announce(card);
    }
    if (!question && !pointedAt && Date.now() > card.closedAt + LINGER) {
      forms.delete(card.question.id);
      moved = true;
      return false;
    }
    if (moved) hold(card, READING);
    return true;
  });
  for (const question of unlisted.values()) {
    const card = { question };
    if (isFirst) hold(card, GLANCE);
    else announce(card);
    board.cards.push(card);
  }
  return (
    board.cards.length > 0 &&
    h(
      ".questions",
      board.cards.map((card) => view(card, now)),
    )
  );
}

/** Call after each drawing. */
export function forgetUnshownQuestions() {
  if (!drawn) board = null;
  drawn = false;
}

function announce(card) {
  card.newUntil = Date.now() + LINGER;
  hold(card, READING);
}

/** `asOf` is a time of the server's by which the question is known to have closed. */
function close(card, status, asOf = Infinity) {
  Object.assign(card, { status, closedAt: Date.now(), closedAsOf: asOf });
}

function hold(card, time) {
  clearTimeout(card.held);
  card.held = setTimeout(() => redraw((card.held = null)), time);
}

function view(card, now) {
  const { id, short_id, name, prompt, schema, task, asked_at, deadline } = card.question;
  if (!forms.has(id)) forms.set(id, new AnswerForm(id, schema));
  const closed = Boolean(card.closedAt);
  const isNew = !closed && Date.now() < card.newUntil;
  return h(
    "section.question",
    { key: id, class: closed ? "closed" : isNew && "new", "aria-label": prompt ?? name },
    h(
      ".about",
      isNew && h("span.badge.running", { role: "status" }, "new question"),
      task && h("span", taskLink(task.id, task.title), " · ", text(task.owner)),
      h(
        "span",
        "signal ",
        h("code", { title: `Question ${short_id}` }, text(name)),
        ` · asked ${ago(asked_at, now)}`,
      ),
      deadline && !closed && h("span.deadline", `${age(deadline - now)} left`),
    ),
    prose(
      prompt ?? "It waits for a signal.",
      prompt?.includes("\n") ? "p.prompt.long" : "p.prompt",
    ),
    forms
      .get(id)
      .view({
        idle: Boolean(closed || card.held || card.sending),
        closed,
        status: h(
          "span.outcome",
          { role: "status", class: !closed && "problem" },
          text(card.status),
        ),
        send: (value, label) => send(card, value, label),
      }),
  );
}

async function send(card, value, label) {
  const { id, taskId } = card.question;
  Object.assign(card, { sending: true, status: null });
  redraw();
  try {
    const { said, now } = await request("answer", { body: { question: id, task: taskId, value } });
    close(card, label ? `${label}. ${said}` : said, now);
  } catch (error) {
    if ([404, 409].includes(error.status)) {
      close(card, "Your answer was not taken: someone answered first, or the wait is over.");
    } else if (error.status !== 400 || !forms.get(id).blame(error.message)) {
      card.status = explained(error);
    }
  }
  card.sending = false;
  redraw();
  refreshAll();
}
