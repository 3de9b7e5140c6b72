// What differs between two prompts, each line with its own source.

import { h } from "./dom.js";

const OTHERS = { tool: "tool", output_schema: "schema", model: "model", settings: "setting" };

export function changeList(changes) {
  const line = ({ kind, text, source, section, words }) =>
    h(
      `div.line.${kind}`,
      Object.hasOwn(OTHERS, section) && h("span.tag", OTHERS[section]),
      h(kind === "added" ? "ins" : "del", marked(text, words ?? [])),
      place(source),
    );
  return h("div.card.diff", changes.map(line));
}

/** A long path loses its start, so that the line stays in sight. */
export const place = (source) => h("small.place", { title: source }, h("bdi", source));

function marked(text, words) {
  const letters = [...text]; // the server counts code points
  const edges = [0, ...words.flat(), letters.length];
  return edges.slice(1).map((end, index) => {
    const piece = letters.slice(edges[index], end).join("");
    return index % 2 ? h("mark", piece) : piece;
  });
}
