// "Try an edit": a past call, asked again with other text, state or model.

import { call } from "./api.js";
import { changeList, place } from "./changes.js";
import { count, dollars, h, heading, markdown, note, readValue, written } from "./dom.js";

const trials = new WeakMap(); // by call, so that an edit outlasts a look at something else

class Trial {
  texts = {}; // by the index of a section
  state = new Map(); // what was typed for each key
  repeat = "3";
  runs = []; // the latest first
  asking = null;
  note = null;

  constructor(session, made, moment) {
    Object.assign(this, { session, made, moment, model: moment.model });
  }

  get edit() {
    const typed = [...this.state].filter(([key, text]) => text !== written(this.moment.state[key]));
    const state = Object.fromEntries(typed.map(([key, text]) => [key, readValue(text)]));
    return {
      call: this.made.call,
      sections: this.texts,
      state,
      model: this.model.trim(),
      repeat: Number(this.repeat),
    };
  }

  get hasText() {
    return this.moment.sections.some(({ text }, index) => (this.texts[index] ?? text) !== text);
  }

  async ask() {
    const { signal } = (this.asking = new AbortController());
    this.session.draw();
    try {
      this.runs.unshift(await call(this.session.address("inspector/try"), this.edit, signal));
      this.session.draw();
      requestAnimationFrame(() =>
        document.querySelector(".reply")?.scrollIntoView({ block: "nearest" }),
      );
    } catch (error) {
      if (!signal.aborted) throw error;
    } finally {
      this.asking = null;
    }
  }

  async copyDiff() {
    const { diff } = await call(this.session.address("inspector/diff"), this.edit);
    // A browser has no clipboard for a page that another machine serves without TLS.
    const copied = await navigator.clipboard?.writeText(diff).then(
      () => true,
      () => false,
    );
    return {
      text: copied ? "Copied. Apply it with git apply." : "Copy this, and apply it with git apply.",
      diff,
    };
  }
}

export async function beginTrial(session, made) {
  if (!trials.has(made)) {
    const moment = await call(session.address("inspector/moment"), { call: made.call });
    trials.set(made, new Trial(session, made, moment));
  }
  await session.show({ pane: "trial", number: made.call, trial: trials.get(made) });
}

export function trialPane(session, made, act) {
  const { trial } = session.shown;
  const { moment, runs, asking } = trial;
  const typing = (change) => (event) => {
    change(event.target.value);
    session.draw();
  };
  const doing = (work) => async () => {
    trial.note = null;
    trial.note = await work().catch((error) => ({ tone: "error", text: error.message }));
    session.draw();
  };

  const section = ({ name, source, text }, index) =>
    h(
      "article.card",
      h("h4", h("b", name), place(source)),
      h("textarea", {
        "aria-label": `Text of ${name}`,
        dir: "auto",
        value: trial.texts[index] ?? text,
        oninput: typing((value) => (trial.texts[index] = value)),
      }),
    );
  const variable = (key) =>
    h(
      "label",
      { key },
      h("span", key),
      h("input", {
        value: trial.state.get(key) ?? written(moment.state[key]),
        oninput: typing((value) => trial.state.set(key, value)),
      }),
    );
  const addKey = ({ target }) => {
    if (target.value.trim()) trial.state.set(target.value.trim(), "");
    target.value = "";
    session.draw();
  };
  const keys = [...new Set([...Object.keys(moment.state), ...trial.state.keys()])];
  const save = () => session.save({ turn: made.turn, state: trial.edit.state });
  return [
    heading(
      `Try an edit · call ${made.call}`,
      "No tool runs, and the session stays as it is.",
      h("button", { onclick: () => act.show({ pane: "call", number: made.call }) }, "Close"),
    ),
    moment.sections.map(section),
    h(
      "details.card.spec",
      h("summary", h("b", "State"), h("span", `as it was then: ${count(keys.length, "key")}`)),
      h(
        "div.fields",
        keys.map(variable),
        h("input", {
          key: "+",
          placeholder: "another key",
          "aria-label": "Another key",
          onchange: addKey,
        }),
      ),
    ),
    h(
      "div.controls",
      h(
        "label.wide",
        "Model",
        h("input", { value: trial.model, oninput: typing((value) => (trial.model = value)) }),
      ),
      h(
        "label",
        "Times",
        h("input", {
          type: "number",
          min: 1,
          max: 10,
          value: trial.repeat,
          oninput: typing((value) => (trial.repeat = value)),
        }),
      ),
      h(
        "button.primary",
        { disabled: Boolean(asking), onclick: doing(() => trial.ask()) },
        "Ask again",
      ),
    ),
    h(
      "div.controls",
      h(
        "button",
        { disabled: !trial.hasText, onclick: doing(() => trial.copyDiff()) },
        "Copy as diff",
      ),
      h("button", { onclick: doing(save) }, "Save as case"),
      asking && [
        h("small", "Asking…"),
        h("button", { key: "stop", onclick: () => asking.abort() }, "Stop asking"),
      ],
    ),
    trial.note && [note(trial.note), trial.note.diff && h("pre.card.patch", trial.note.diff)],
    runs.map((run, index) => [
      h(
        "h3",
        `Try ${runs.length - index}`,
        !run.changes.length && h("span", "with the same prompt and model"),
      ),
      run.changes.length > 0 && changeList(run.changes),
      h(
        "div.replies",
        reply("Original", moment.reply),
        h(
          "div",
          run.replies.map((one, n) => reply(`New ${n + 1}`, one)),
        ),
      ),
    ]),
    !runs.length && [
      h("h3", "The reply that it got"),
      h("div.replies", reply("Original", moment.reply)),
    ],
  ];
}

function reply(title, { text, tree, calls, usage, cost, seconds, error }) {
  const facts = [
    `${usage.input.toLocaleString("en")} in`,
    `${usage.output.toLocaleString("en")} out`,
    dollars(cost),
    `${seconds.toFixed(1)} s`,
  ];
  return h(
    "article.card.reply",
    h("h4", h("b", title), !error && h("span", facts.filter(Boolean).join(" · "))),
    error && note({ tone: "error", text: error }),
    text && h("div.said", markdown(tree)),
    calls.map((one) => h("pre", h("b", one.name), ` ${one.arguments}`)),
    !(error || text || calls.length) && h("p.empty", "No reply is stored."),
  );
}
