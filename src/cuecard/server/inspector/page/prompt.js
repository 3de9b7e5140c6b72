// The model calls of a session, and the chosen one's prompt, changes and cache.

import { changeList, place } from "./changes.js";
import { $, count, dollars, fill, h, heading, note } from "./dom.js";
import { trialPane } from "./trial.js";

const HUES = ["instruction", "topic", "preset", "memory", "rules", "plan", "tools", "suffix"];
const PLACES = { late: "sent after the history", user: "sent in the user's message" };
let marked = null; // the chip that was last brought into sight

export function drawPrompt(session, act) {
  const { shown, preview } = session;
  const calls = [...session.calls, ...session.started];
  const chosen =
    shown.pane === "latest" ? calls.at(-1) : calls.find(({ call }) => call === shown.number);
  const pane = chosen || shown.pane === "cache" ? shown.pane : "next";
  const chip = (flag, label, name, pressed, goal) => {
    const attributes = {
      key: goal.number ?? goal.pane,
      "aria-pressed": pressed,
      tabindex: pressed ? 0 : -1,
    };
    return h(
      `button.chip.${flag}`,
      { ...attributes, onclick: () => act.show(goal) },
      h("small", label),
      name,
    );
  };
  const callChip = (one) => {
    const flag = one.running
      ? "running"
      : one.error
        ? "failed"
        : one.changes?.length
          ? "changed"
          : "";
    const goal = { pane: "call", number: one.call };
    return chip(flag, `${one.call} · turn ${one.turn}`, one.prompt.agent, one === chosen, goal);
  };
  fill(
    $("stored"),
    calls[0]?.call > 1 &&
      h("button.chip.next", { tabindex: -1, onclick: act.showEarlierCalls }, "earlier"),
    calls.map(callChip),
  );
  fill(
    $("others"),
    chip(
      "next",
      preview.topic ? "preview" : "next",
      preview.prompt?.agent ?? "call",
      pane === "next",
      { pane: "next" },
    ),
    calls.length > 0 && chip("next", "session", "cache", pane === "cache", { pane: "cache" }),
  );
  const pressed = $("stored").querySelector("[aria-pressed=true]");
  if (pressed?.offsetParent && pressed !== marked && !$("stored").matches(":active")) {
    (marked = pressed).scrollIntoView({ block: "nearest", inline: "nearest" });
  }
  const describe = { next: nextCall, cache: cachePane, trial: trialPane }[pane] ?? madeCall;
  const key = `${session.address("")} ${pane} ${pane === "latest" ? "" : (chosen?.call ?? "")}`;
  fill($("call"), h("div.pane", { key }, describe(session, chosen, act)));
}

function nextCall({ preview, shown, edited, pending, record }) {
  const { prompt, error, affected, topic } = preview;
  if (!record || topic !== shown.topic || !(prompt || error)) return h("p.empty", "Loading…");
  const cause = [edited && "the edit", pending.size > 0 && "the state that you set"]
    .filter(Boolean)
    .join(" and ");
  const changes = affected[prompt?.agent];
  const skipped = `A preview runs nothing, so it left out: ${prompt?.skipped.join(", ")}. The real prompt may differ.`;
  return [
    heading(
      [topic ? "Preview" : "Next call", prompt && ` · ${prompt.agent}`],
      "No model was called.",
    ),
    error && note({ tone: "error", text: error }),
    prompt?.skipped.length > 0 && note({ tone: "warning", text: skipped }),
    changes && [h("h3", `Changed by ${cause}`), changeList(changes)],
    cause && prompt && !changes && h("h3", `Not changed by ${cause}`),
    prompt && contents(prompt, changes),
  ];
}

function madeCall(_, call, act) {
  const { prompt, changes = [], against } = call;
  const phase = prompt.phase !== "reason" && ` · ${prompt.phase.replace("_", " ")}`;
  const canBeTried = Boolean(call.changes && call.position); // it is stored, and not by release 0.1
  // Of a call that the first release stored, only the tools' names are known.
  const named = (kind, names) => names.map((text) => ({ kind, text, section: "tool" }));
  const hasTools = !against || changes.some(({ section }) => section === "tool");
  const all = hasTools
    ? changes
    : [...changes, ...named("removed", call.tools_removed), ...named("added", call.tools_added)];
  return [
    heading(
      [`Call ${call.call} · ${prompt.agent}`, phase],
      call.model,
      canBeTried && h("button", { onclick: () => act.beginTrial(call) }, "Try an edit"),
    ),
    call.error && note({ tone: "error", text: call.error }),
    call.running ? note({ text: "The model is answering…" }) : usage(call),
    against && h("h3", `${all.length ? "Changed" : "No change"} since call ${against}`),
    all.length > 0 && changeList(all),
    contents(prompt, changes),
  ];
}

function usage({ usage: { input, output, cache_read: read }, cost, advice = [] }) {
  const share = input ? Math.round((100 * read) / input) : 0;
  const figure = (number, label) => h("div", h("b", number.toLocaleString("en")), label);
  return h(
    "div.cache",
    figure(input, "tokens in"),
    figure(output, "out"),
    cost != null && h("div", h("b", dollars(cost))),
    h(
      "div.share",
      h("p", h("b", `${share}%`), `cached · ${count(read, "token")}`),
      h("div.meter", h("span", { style: `width: ${share}%` })),
    ),
    advice.map(({ problem, source, edit }) =>
      h("p.why", problem, source && [" ", h("code", source)], ` ${edit}`),
    ),
  );
}

function cachePane({ advice }) {
  const cause = ({ problem, edit, source, tokens, cost, calls }) => {
    const waste = [
      tokens > 0 && `about ${count(tokens, "token")}`,
      cost > 0 && dollars(cost),
      count(calls.length, "call"),
    ];
    return h(
      "article.card.advice",
      h("h4", h("b", waste.filter(Boolean).join(" · ")), place(source)),
      h("p", problem),
      edit && h("p", h("b", edit)),
    );
  };
  return [
    heading("Cache", "What this session paid for in full, though the provider could have kept it"),
    advice ? advice.map(cause) : h("p.empty", "Loading…"),
    advice?.length === 0 && h("p.empty", "No cause of a missed cache was found."),
  ];
}

function contents(prompt, changes = []) {
  const key = (section, text) => JSON.stringify([section, text]);
  const added = new Set(
    changes.filter(({ kind }) => kind === "added").map((c) => key(c.section, c.text)),
  );
  const total = prompt.sections.reduce((sum, section) => sum + section.tokens, 0);
  const settings = Object.entries(prompt.settings).map(
    ([name, value]) => `${name}: ${JSON.stringify(value)}`,
  );

  function card({ name, source, text, tokens, place: where, lines }) {
    const file = source.replace(/\d+$/, "");
    const row = (line, index) => {
      const number = lines[index].startsWith(file) && lines[index].slice(file.length);
      const attributes = { title: lines[index], "data-line": number || "" };
      return h(`span.${added.has(key(name, line)) ? "new" : ""}`, attributes, line);
    };
    const facts = [PLACES[where], count(tokens, "token")].filter(Boolean).join(" · ");
    return h(
      `article.card.${hue(name)}`,
      h("h4", h("b", name), place(source), h("span", facts)),
      h("pre.numbered", text.split("\n").map(row)),
    );
  }

  const slice = ({ name, tokens }) =>
    h(`span.${hue(name)}`, { title: name, style: `flex-grow: ${tokens}` });
  const tool = ({ name, description, parameters, source }) =>
    h(
      "details.card.spec",
      { key: name },
      h("summary", h("b", name), h("span", { dir: "auto" }, description), place(source)),
      h("pre", JSON.stringify(parameters, null, 2)),
    );
  return [
    h("h3", "System prompt", h("span", `about ${count(total, "token")}`)),
    h("div.slices", prompt.sections.map(slice)),
    prompt.sections.map(card),
    prompt.tools.length > 0 && h("h3", "Tools on offer"),
    prompt.specs.length
      ? prompt.specs.map(tool)
      : prompt.tools.length > 0 && h("pre.card", prompt.tools.join(", ")),
    prompt.output_schema && [
      h("h3", "The answer's schema"),
      h("pre.card", JSON.stringify(prompt.output_schema, null, 2)),
    ],
    settings.length > 0 && [h("h3", "Settings"), h("pre.card", settings.join("\n"))],
  ];
}

/** A section keeps its colour from call to call. */
function hue(name) {
  const known = HUES.findIndex((start) => name.startsWith(start));
  const sum = [...name].reduce((total, letter) => total + letter.codePointAt(0), 0);
  return `hue${known < 0 ? 3 + (sum % 5) : known}`;
}
