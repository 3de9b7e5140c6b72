// The topic graph, the plan and the state.

import { $, fill, h } from "./dom.js";

const GUTTER = 44; // pixels
const FEW_TOPICS = 8; // with more, rows are lower, and only the ways that matter now are drawn
const FEW_KEYS = 10; // with more, the state gets a filter
let marked = null; // the topic that was last brought into sight

export function drawAgent(session, agent, act) {
  drawGraph(session, agent, act);
  const plan = session.live?.plan ?? session.record?.plan ?? [];
  const step = ({ title, status, evidence }) =>
    h(`li.${status}`, { title: status }, title, evidence && h("small", evidence));
  fill($("plan"), plan.length && [h("h2", "Plan"), h("ol", plan.map(step))]);
  drawState(session, agent, act);
}

function drawState({ record, live, pending, preview }, agent, act) {
  const values = new Map(Object.entries({ ...agent.state, ...record?.state, ...live?.changed }));
  for (const key of live?.removed ?? []) values.delete(key);
  const differs = (key) =>
    JSON.stringify(values.get(key)) !== JSON.stringify(record.state[key] ?? agent.state[key]);
  const changed = new Set(live ? Object.keys(live.changed).filter(differs) : record?.changed);
  const isMany = values.size > FEW_KEYS;
  const wanted = isMany ? $("filter").value.trim().toLowerCase() : "";
  const entry = (key, value) => [
    h("dt", h("button", { title: "Set this key", onclick: () => act.editKey(key, value) }, key)),
    h("dd", JSON.stringify(value)),
  ];
  const unsent = ([key, { value }]) => {
    const refusal =
      Object.hasOwn(preview.refused, key) && `Will not be sent. ${preview.refused[key]}`;
    const when = key.startsWith("temp:") ? "goes with every message" : "goes with the next message";
    const remove = h(
      "button",
      { "aria-label": `Remove ${key}`, onclick: () => act.unsetKey(key) },
      "Remove",
    );
    return h(
      `div.pending.${refusal ? "error" : ""}`,
      { key: `+${key}` },
      entry(key, value),
      h("dd.when", h("span", refusal || when), remove),
    );
  };
  const keys = [...values.keys()].filter((key) => key.toLowerCase().includes(wanted));
  if (isMany) keys.sort((a, b) => changed.has(b) - changed.has(a));
  $("filter").hidden = !isMany;
  fill(
    $("state"),
    [...pending].map(unsent),
    keys.map((key) =>
      h(
        `div.${changed.has(key) ? "changed" : ""}`,
        { key: `=${key}` },
        entry(key, values.get(key)),
      ),
    ),
    !keys.length &&
      !pending.size &&
      h("div.empty", wanted ? "No key has that in its name." : "Nothing is set."),
  );
}

/** Topics in a column. Ways down curve to the left of it, and ways back up to the right. */
function drawGraph({ record, live, preview, shown }, agent, act) {
  const [root] = agent.topics;
  const topics = agent.topics.filter((topic) => topic !== root || !root.entry);
  const rows = new Map(topics.map(({ name }, row) => [name, row]));
  const isMany = topics.length > FEW_TOPICS;
  const height = isMany ? 26 : 38;
  const active = live?.speaker ?? record?.active_agent ?? root.entry ?? root.name;
  const taken = new Set(
    [...(record?.taken ?? []), ...(live?.taken ?? [])].map((way) => way.join("\n")),
  );
  const ways = agent.branches
    .filter(({ kind }) => ["transition", "delegation"].includes(kind))
    .filter(({ agent, label }) => agent !== label && rows.has(agent) && rows.has(label))
    .map((way) => ({ ...way, used: taken.has(`${way.agent}\n${way.label}`) }));
  const drawn = ways.filter((way) => !isMany || way.used || way.agent === (shown.topic ?? active));

  function side(down) {
    const [edge, away] = down ? [GUTTER, -1] : [0, 1];
    const goes = (way) => rows.get(way.agent) < rows.get(way.label) === down;
    const arrows = drawn
      .filter(goes)
      .sort((a, b) => a.used - b.used)
      .map(({ kind, agent, label, used }) => {
        const [from, to] = [rows.get(agent), rows.get(label)];
        const [start, end] = [(from + 0.5) * height - away * 4, (to + 0.5) * height + away * 4];
        const bend = edge + away * 1.3 * (GUTTER - 26 / Math.abs(to - from) ** 0.8);
        const tip = edge + away * 2;
        const marks = used ? ".taken" : "";
        const d = `M${edge} ${start}C${bend} ${start} ${bend} ${end} ${tip} ${end}`;
        return [
          h(`path.${kind}${marks}`, { d, "data-way": `${agent} ${label}` }),
          h(`path.tip${marks}`, { d: `M${tip} ${end}l${away * 6} -3.5v7z` }),
        ];
      });
    const size = { width: ways.some(goes) ? GUTTER : 0, height: topics.length * height };
    return h("svg", { ...size, "aria-hidden": true }, arrows);
  }

  const node = ({ name, description }) => {
    const targets = new Set(ways.filter((way) => way.agent === name).map((way) => way.label));
    const title = [description, targets.size && `Leads to ${[...targets].join(", ")}`];
    const attributes = {
      key: name,
      title: title.filter(Boolean).join("\n"),
      "aria-current": name === active,
      onclick: () => act.show({ pane: "next", topic: name }),
    };
    return h(
      `button.topic.${Object.hasOwn(preview.affected, name) ? "affected" : ""}`,
      attributes,
      h("span", name),
    );
  };
  fill(
    $("graph"),
    side(true),
    h("div", { style: `--row: ${height}px` }, topics.map(node)),
    side(false),
  );
  const current =
    $("graph").querySelector(".affected") ?? $("graph").querySelector("[aria-current=true]");
  if (current?.offsetParent && current !== marked && !$("graph").matches(":hover")) {
    (marked = current).scrollIntoView({ block: "nearest" });
  }
}
