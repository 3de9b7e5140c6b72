// The conversation: messages, tool calls, and the question of an approval.

import { $, fill, h } from "./dom.js";

const opened = new Set(); // tool calls that are unfolded
const STANDING = { human: "A person has this conversation.", ended: "The session has ended." };

export function drawChat(view, act) {
  const { session, agent } = view;
  const results = new Map(session.messages.map((message) => [message.call_id, message]));
  const rows = [];
  let turn = 0;
  let speaker = null;
  for (const message of session.messages) {
    if (message.role === "user" && message.origin === "user") {
      [turn, speaker] = [message.turn || turn, null];
      const unstored = view.ran.filter((ran) => ran.turn === message.turn && !results.has(ran.call.id));
      rows.push(h("p.said.user", message.text), unstored.map((ran) => toolCall(ran.call, ran.result)));
    } else if (message.role === "assistant") {
      const calls = message.calls.filter((call) => !agent.quiet_tools.includes(call.name));
      if (!message.text && !calls.length) continue;
      if (message.agent !== speaker) rows.push(byline((speaker = message.agent), turn, act));
      if (message.text) rows.push(h(`p.said${message.shown ? "" : ".working"}`, message.text));
      rows.push(calls.map((call) => toolCall(call, results.get(call.id), session.approval)));
    }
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
    STANDING[session.status] && h("p.note", STANDING[session.status]),
    view.running && h("p.busy", "Working…"),
  );
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function byline(agent, turn, act) {
  const onclick = () => act.showCallOf(agent, turn);
  const attributes = { title: "Show its prompt", "data-key": `${turn} ${agent}`, onclick };
  return h("button.byline", attributes, agent || "assistant");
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
