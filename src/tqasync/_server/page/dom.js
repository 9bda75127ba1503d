// Builds and updates elements. Strings only ever become text nodes, so a name is never markup.

const SVG = "http://www.w3.org/2000/svg";

/** `h("p.note", {title}, "text", child)`. Children may be nested arrays; falsy ones are left out. */
export function h(selector, ...rest) {
  return build((tag) => document.createElement(tag), selector, rest);
}

export function svg(selector, ...rest) {
  return build((tag) => document.createElementNS(SVG, tag), selector, rest);
}

function build(create, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag || "div");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) set(element, name, value);
  element.append(...rest.flat(Infinity).filter(Boolean));
  return element;
}

function set(element, name, value) {
  // The page's security policy refuses a style attribute, but not the property.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

/** Give `parent` these children, keeping the nodes that it has, so that a selection survives. */
export function patch(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((fresh, index) => {
    const node = old[index];
    if (!node) parent.append(fresh);
    else if (node.nodeName !== fresh.nodeName) node.replaceWith(fresh);
    else if (node.nodeType !== Node.TEXT_NODE) update(node, fresh);
    else if (node.data !== fresh.data) node.data = fresh.data;
  });
  for (const node of old.slice(children.length)) node.remove();
}

function update(node, fresh) {
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) set(node, name, value);
  }
  patch(node, [...fresh.childNodes]);
}

/** A user's name, which may be long, or written from right to left. */
export const named = (name) => h("bdi.name", breakable(name));

/** A name that wraps between its words, where it must wrap. */
const breakable = (name) => name.split(/(?<=[_/.])(?=\p{L})/u).map((word, index) => [index && h("wbr"), word]);

/** A sentence of the controller's, with its code and the names that it quotes set apart. */
export function prose(text) {
  const parts = text.split(/(?<![^\s(])('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`)/);
  const quoted = (part) => (part[0] === "`" ? h("code", part.slice(1, -1)) : h("bdi.quoted", breakable(unquote(part))));
  return parts.map((part, index) => (index % 2 ? quoted(part) : part));
}

/** The string that Python writes as this literal. */
function unquote(literal) {
  return literal.slice(1, -1).replace(/\\(x[\da-f]{2}|u[\da-f]{4}|U00[\da-f]{6}|.)/g, (_, escape) => {
    if (escape.length > 1) return String.fromCodePoint(parseInt(escape.slice(1), 16));
    return { n: "\n", r: "\r", t: "\t" }[escape] ?? escape;
  });
}

export function meter(share, kind = "") {
  const width = share > 0 ? `max(3px, ${Math.min(share, 1) * 100}%)` : "0";
  return h(`span.meter.${kind}`, h("i", { style: `width: ${width}` }));
}
