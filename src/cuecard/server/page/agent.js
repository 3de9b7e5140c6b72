// The topic graph, the plan and the state.

import { $, fill, h } from "./dom.js";

const ROW = 40; // pixels, as in the style sheet
const GUTTER = 44;

export function drawAgent(view, act) {
  drawGraph(view, act);
  const { plan, state } = view.session;
  const step = ({ title, status, evidence }) =>
    h(`li.${status}`, { title: status }, title, evidence && h("small", evidence));
  fill($("plan"), plan.length && [h("h2", "Plan"), h("ol", plan.map(step))]);
  const values = Object.entries({ ...view.agent.state, ...state, ...view.pending });
  fill(
    $("state"),
    values.map(([key, value]) => {
      const mark = Object.hasOwn(view.pending, key) ? "pending" : view.changed.has(key) ? "changed" : "";
      return h(`div.${mark}`, h("dt", key), h("dd", JSON.stringify(value)));
    }),
    !values.length && h("div.empty", "Nothing is set."),
  );
}

/** Topics in a column. Ways down curve to the left of it, and ways back up to the right. */
function drawGraph({ agent, session, calls, speaker }, act) {
  const [root] = agent.topics;
  const topics = agent.topics.filter((topic) => topic !== root || !root.entry);
  const rows = new Map(topics.map(({ name }, row) => [name, row]));
  const path = calls.map((call) => call.prompt.agent);
  const taken = new Set(path.map((name, index) => `${path[index - 1]}\n${name}`));
  const ways = agent.branches.filter(
    ({ kind, agent, label }) =>
      ["transition", "delegation"].includes(kind) && agent !== label && rows.has(agent) && rows.has(label),
  );

  function side(down) {
    const [edge, away] = down ? [GUTTER, -1] : [0, 1];
    const arrows = ways
      .filter((way) => rows.get(way.agent) < rows.get(way.label) === down)
      .map((way) => ({ ...way, used: taken.has(`${way.agent}\n${way.label}`) }))
      .sort((a, b) => a.used - b.used)
      .map(({ kind, agent, label, used }) => {
        const [from, to] = [rows.get(agent), rows.get(label)];
        const [start, end] = [(from + 0.5) * ROW - away * 5, (to + 0.5) * ROW + away * 5];
        const bend = edge + away * 1.3 * (GUTTER - 26 / Math.abs(to - from) ** 0.8);
        const tip = edge + away * 2;
        const marks = used ? ".taken" : "";
        return [
          h(`path.${kind}${marks}`, { d: `M${edge} ${start}C${bend} ${start} ${bend} ${end} ${tip} ${end}` }),
          h(`path.tip${marks}`, { d: `M${tip} ${end}l${away * 6} -3.5v7z` }),
        ];
      });
    const size = { width: arrows.length ? GUTTER : 0, height: topics.length * ROW };
    return h("svg", { ...size, "aria-hidden": true }, arrows);
  }

  const active = speaker ?? session.active_agent ?? root.entry ?? root.name;
  const node = ({ name, description }) => {
    const targets = ways.filter((way) => way.agent === name).map((way) => way.label);
    const title = [description, targets.length && `Leads to ${targets.join(", ")}`];
    const attributes = {
      title: title.filter(Boolean).join("\n"),
      "aria-current": name === active,
      "data-key": name,
      onclick: () => act.showTopic(name),
    };
    return h("button.topic", attributes, name);
  };
  fill($("graph"), side(true), h("div", topics.map(node)), side(false));
}
