// Builds elements. Text only ever becomes text nodes, so nothing is read as markup.

export const $ = (id) => document.getElementById(id);

/** h("p.note", { title, onclick }, ...children). Empty attributes and children are left out. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = ["svg", "path"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(node.style, value);
    else if (value != null) node.setAttribute(key, value);
  }
  node.append(...present(children));
  return node;
}

/** Replaces what `parent` holds. The focus stays on the element with the same `data-key`. */
export function fill(parent, ...children) {
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  parent.replaceChildren(...present(children));
  if (key) parent.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus();
}

const present = (children) => children.flat(Infinity).filter(Boolean);

export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
