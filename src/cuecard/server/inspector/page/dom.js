// Describes elements, and makes the page match. Text only ever becomes text nodes.

export const $ = (id) => document.getElementById(id);

/** h("p.note", { key, title, onclick }, ...children). Empty attributes and children are left out. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const given = children[0]?.constructor === Object ? children.shift() : {};
  const { key, ...attributes } = { class: classes.filter(Boolean).join(" ") || null, ...given };
  return new Description(tag, key, attributes, present(children));
}

class Description {
  constructor(tag, key, attributes, children) {
    Object.assign(this, { tag, key, attributes, children });
  }
}

const present = (children) => children.flat(Infinity).filter(Boolean);
const drawn = new WeakMap(); // what each element was last made to match
const kindOf = (wanted) => (wanted?.tag ? `${wanted.tag} ${wanted.key ?? ""}` : "text");

/**
 * Makes `parent` hold `children`. Only what differs is touched, so the focus, a selection, a click
 * under way and an unfolded <details> all outlast a redraw.
 */
export function fill(parent, ...children) {
  const spare = Map.groupBy([...parent.childNodes].reverse(), (node) => kindOf(drawn.get(node)));
  const nodes = present(children).map((wanted) => match(spare.get(kindOf(wanted))?.pop(), wanted));
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function match(node, wanted) {
  if (!wanted.tag) {
    const text = String(wanted);
    if (!node) return new Text(text);
    if (!text.startsWith(node.data)) node.data = text;
    else if (text.length > node.length) node.appendData(text.slice(node.length));
    return node;
  }
  node ??= ["svg", "path"].includes(wanted.tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", wanted.tag)
    : document.createElement(wanted.tag);
  const before = drawn.get(node);
  if (before === wanted) return node;
  for (const name in { ...before?.attributes, ...wanted.attributes }) {
    if (wanted.attributes[name] !== before?.attributes[name])
      set(node, name, wanted.attributes[name]);
  }
  fill(node, wanted.children);
  drawn.set(node, wanted);
  return node;
}

function set(node, name, value) {
  if (name === "style") node.style.cssText = value ?? "";
  else if (name.startsWith("on") || name === "disabled") node[name] = value;
  else if (name === "value") node.value === value || (node.value = value);
  else if (value == null) node.removeAttribute(name);
  else node.setAttribute(name, value);
}

/** Describes an object once, so that a redraw skips it until the object is replaced. */
export function once(describe) {
  const known = new WeakMap();
  return (value, ...more) =>
    known.get(value) ?? known.set(value, describe(value, ...more)).get(value);
}

/** Markdown, from the tree that the server made of it. Each outer block finds its own direction. */
export const markdown = (tree, dir = "auto") =>
  tree.map((node) => {
    if (typeof node === "string") return node;
    const [tag, attributes, ...children] = node;
    return h(tag, { ...attributes, dir }, markdown(children, null));
  });

export const note = ({ text, tone }) => h(`p.note.${tone ?? ""}`, text);

export const heading = (title, facts, ...more) =>
  h("div.heading", h("h2", title), h("span", facts), more);

export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const dollars = (cost) => cost != null && `$${cost.toFixed(cost >= 1 ? 2 : 4)}`;

/** JSON if it is, except that a number must read back the same: 1.10 stays text. */
export function readValue(text) {
  try {
    const value = JSON.parse(text);
    return typeof value === "number" && String(value) !== text ? text : value;
  } catch {
    return text;
  }
}

/** As it must be typed for `readValue` to give it. */
export const written = (value) =>
  typeof value === "string" && readValue(value) === value ? value : (JSON.stringify(value) ?? "");
