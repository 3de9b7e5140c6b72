// The model calls of a session, and the chosen one's prompt, changes and cache.

import { $, count, fill, h } from "./dom.js";

const HUES = ["instruction", "topic", "preset", "memory", "rules", "plan", "tools", "suffix"];
const HEADS = {
  first: "A new leading message",
  kept: "The leading message was kept",
  rewritten: "The leading message was rewritten",
};

export function drawPrompt(view, act) {
  const chosen = view.calls[view.chosen];
  const chip = (index, label, name, flag) =>
    h(
      `button.chip.${flag}`,
      {
        "aria-pressed": index === view.chosen,
        tabindex: index === view.chosen ? 0 : -1,
        "data-key": `call ${index}`,
        onclick: () => act.showCall(index),
      },
      h("small", label),
      name,
    );
  fill(
    $("calls"),
    view.calls.map((call, index) => {
      const flag = call.error ? "failed" : call.changes?.length ? "changed" : "";
      return chip(index, `${call.call} · turn ${call.turn}`, call.prompt.agent, flag);
    }),
    chip(null, "next", view.next.prompt?.agent ?? "call", "next"),
  );
  $("calls").querySelector("[aria-pressed=true]")?.scrollIntoView({ block: "nearest", inline: "center" });
  fill($("call"), chosen ? madeCall(chosen) : nextCall(view.next));
}

function nextCall({ prompt, error }) {
  const facts = "Built as a real call is. No model was called.";
  return [
    h("div.heading", h("h2", "Next call", prompt && ` · ${prompt.agent}`), h("span", facts)),
    error && h("p.note.error", error),
    prompt && sections(prompt),
  ];
}

function madeCall(call) {
  const { prompt, usage } = call;
  const phase = prompt.phase !== "reason" && ` · ${prompt.phase.replace("_", " ")}`;
  return [
    h("div.heading", h("h2", `Call ${call.call} · ${prompt.agent}`, phase), h("span", call.model)),
    call.error && h("p.note.error", call.error),
    cache(call, usage),
    call.against && changes(call),
    sections(prompt, call),
  ];
}

function cache({ head = "first", advice: [why] = [] }, { input = 0, output = 0, cache_read: read = 0 } = {}) {
  const share = input ? Math.round((100 * read) / input) : 0;
  const figure = (number, label) => h("div", h("b", number.toLocaleString("en")), label);
  return h(
    "div.cache",
    figure(input, "tokens in"),
    figure(output, "out"),
    h(
      "div.share",
      h("p", h("b", `${share}%`), `cached · ${count(read, "token")}`),
      h("div.meter", h("span", { style: { width: `${share}%` } })),
    ),
    h("p.why", why ? [why.problem, why.source && ` (${why.source})`, ` ${why.edit}`] : `${HEADS[head]}.`),
  );
}

function changes(call) {
  const line = (kind, text, source) =>
    h(`div.line.${kind}`, h(kind === "added" ? "ins" : "del", text), h("small", h("bdi", source)));
  const lines = [
    call.changes.map(({ kind, text, source }) => line(kind, text, source)),
    call.tools_removed.map((name) => line("removed", name, "tool")),
    call.tools_added.map((name) => line("added", name, "tool")),
  ].flat();
  if (!lines.length) return h("h3", `No change since call ${call.against}`);
  return [h("h3", `Changed since call ${call.against}`), h("div.card.diff", lines)];
}

function sections(prompt, { changes = [], late, late_lines: lateLines = [] } = {}) {
  const key = (section, text) => JSON.stringify([section, text]);
  const keys = (lines) => new Set(lines.map((line) => key(line.section, line.text)));
  const [added, moved] = [keys(changes.filter(({ kind }) => kind === "added")), keys(lateLines)];
  const total = prompt.sections.reduce((sum, section) => sum + section.tokens, 0);

  function card(section) {
    const lines = section.text.split("\n").map((text, index) => {
      const id = key(section.name, text);
      const marks = `${added.has(id) ? ".new" : ""}${moved.has(id) ? ".late" : ""}`;
      return [index && "\n", marks ? h(`mark${marks}`, text) : text];
    });
    return h(
      `article.card.${hue(section.name)}`,
      h("h4", h("b", section.name), h("code", section.source), h("span", count(section.tokens, "token"))),
      h("pre", lines),
    );
  }

  const slice = ({ name, tokens }) =>
    h(`span.${hue(name)}`, { title: name, style: { flexGrow: tokens } });
  return [
    h("h3", "System prompt", h("span", `about ${count(total, "token")}`)),
    h("div.slices", prompt.sections.map(slice)),
    prompt.sections.map(card),
    late && [
      h("h3", "Sent after the history", h("span", "which spares the cache")),
      h("pre.card", late),
    ],
    prompt.tools.length && [
      h("h3", "Tools on offer"),
      h("p.offered", prompt.tools.map((name) => h("code", name))),
    ],
  ];
}

/** A section keeps its colour from call to call. */
function hue(name) {
  const known = HUES.findIndex((start) => name.startsWith(start));
  const sum = [...name].reduce((total, letter) => total + letter.codePointAt(0), 0);
  return `hue${known < 0 ? 3 + (sum % 5) : known}`;
}
