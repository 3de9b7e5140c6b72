// The conversation: messages, tool calls, and the question of an approval.

import { $, fill, h } from "./dom.js";

const opened = new Set(); // tool calls that are unfolded

const resultsOf = (messages) => new Map(messages.map((message) => [message.call_id, message]));

/** Each text and tool call. Its place is the user's message that it follows, and a step after it. */
function* steps(messages, counts = () => true) {
  let [turn, asked, step] = [0, 0, 0];
  for (const message of messages) {
    if (message.origin === "user") {
      [turn, asked, step] = [message.turn || turn, asked + 1, 0];
      yield { turn, asked, step: -1, message };
    } else if (message.role === "assistant") {
      if (message.text) yield { turn, asked, step: message.shown ? step++ : step, message };
      for (const call of message.calls) {
        yield { turn, asked, step: counts(call) ? step++ : step, message, call };
      }
    }
  }
}

/** The calls that were seen live and are in no stored message, with where they belong. */
export function unstored(live, stored) {
  const ids = new Set(stored.flatMap(({ calls = [] }) => calls.map(({ id }) => id)));
  const results = resultsOf(live);
  return [...steps(live, ({ id }) => ids.has(id))]
    .filter(({ call }) => call && !ids.has(call.id) && results.has(call.id))
    .map((found) => ({ ...found, result: results.get(found.call.id) }));
}

export function drawChat(view, act) {
  const { session, agent } = view;
  const results = resultsOf(session.messages);
  const all = [...view.ran, ...steps(session.messages)].sort((a, b) => a.asked - b.asked || a.step - b.step);
  const rows = [];
  let speaker = null;
  for (const { turn, message, call, result } of all) {
    if (call && agent.quiet_tools.includes(call.name)) continue;
    if (message.agent && message.agent !== speaker) rows.push(byline(message.agent, turn, act));
    speaker = message.agent;
    const kind = message.role === "user" ? "user" : message.shown ? "" : "working";
    if (call) rows.push(toolCall(call, result ?? results.get(call.id), session.approval));
    else rows.push(h(`p.said.${kind}`, message.text));
  }
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  log.setAttribute("aria-busy", Boolean(view.running));
  fill(
    log,
    view.welcome && h("p.said", view.welcome),
    rows.length || view.welcome ? rows : h("p.empty", "Say something, and watch the prompt change."),
    view.notes.map(({ kind, text }) => h(`p.note.${kind}`, text)),
    session.approval && approval(session.approval, act),
    session.status === "human" && handover(act),
    session.status === "ended" && h("p.note", "The session has ended."),
    view.running && h("p.busy", "Working…"),
  );
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function byline(agent, turn, act) {
  const onclick = () => act.showCallOf(agent, turn);
  const attributes = { title: "Show its prompt", "data-key": `${turn} ${agent}`, onclick };
  return h("button.byline", attributes, agent);
}

function toolCall(call, result, waiting) {
  const status = result?.status ?? (waiting ? "waiting" : "running");
  const ontoggle = ({ target }) => (target.open ? opened.add(call.id) : opened.delete(call.id));
  return h(
    "details.tool",
    { open: opened.has(call.id) ? "" : null, ontoggle },
    h(
      "summary",
      { "data-key": call.id },
      h("b", call.name),
      h("span.arguments", call.arguments),
      h(`span.tag.${status}`, status.replace("_", " ")),
    ),
    h("pre", call.arguments),
    result && h("pre", result.text || "(no result)"),
  );
}

function handover(act) {
  return h(
    "div.approval",
    { role: "group", "aria-label": "Handover" },
    h("p", "You have this conversation. ", h("small", "What you write is your reply to the user.")),
    h("div.actions", h("button", { "data-key": "back", onclick: act.handBack }, "Hand back to the agent")),
  );
}

function approval(asked, act) {
  const answer = (label, yes) => {
    const onclick = () => act.decide(asked.call_id, yes);
    return h(yes ? "button.primary" : "button", { "data-key": label, onclick }, label);
  };
  return h(
    "div.approval",
    { role: "group", "aria-label": "Approval" },
    h("p", "Run ", h("code", asked.name), "? ", h("small", `The ${asked.approver} decides.`)),
    h("pre", asked.preview || asked.arguments),
    h("div.actions", answer("Deny", false), answer("Approve", true)),
  );
}
