// Whatever comes from the router goes into the page as text nodes, never as markup.

const $ = (id) => document.getElementById(id);

// The spec is a tag and its classes, as in "div.card".
function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function button(spec, text, onclick, label = null) {
  return Object.assign(el(spec, text), { type: "button", onclick, ariaLabel: label });
}

// What has not changed is left alone, so that it keeps the focus and any selection.
function fill(node, ...children) {
  const [fresh, old] = [[...el("div", ...children).childNodes], [...node.childNodes]];
  if (fresh.length !== old.length) node.replaceChildren(...fresh);
  else fresh.forEach((child, at) => child.isEqualNode(old[at]) || old[at].replaceWith(child));
}

// Choices are only added, so that none goes from under the reader.
function addChoices(select, names) {
  const known = new Set([...select.options].map((option) => option.value));
  const added = [...new Set(names)].filter((name) => name && !known.has(name));
  select.append(...added.map((name) => Object.assign(el("option", name), { value: name })));
}

const LEVELS = {
  serving: "ok", exact: "ok", ready: "ok", served: "ok",
  failed: "failure", stalled: "failure", kept_apart: "failure", down: "failure", gone: "failure",
  failing: "failure", gave_up: "failure", retired: "faint", left: "faint",
};
const pill = (state) => el(`span.pill.${LEVELS[state] ?? "warning"}`, state.replaceAll("_", " "));
const named = (text, title = text) => Object.assign(el("span", text), { title });
const wrapped = (text) => el("span.wraps", text);
const flagged = (text, level) => (level ? el(`span.toned.${level}`, text) : text);

// There is little room, so a model goes without its publisher, unless that is what tells it from another.
let servedModels = [];
const shortName = (name) => name.split("/").at(-1) || name;
function modelName(name) {
  const isAmbiguous = servedModels.some((other) => other !== name && shortName(other) === shortName(name));
  const node = named((isAmbiguous ? name : shortName(name)) || NONE, name);
  node.className = "wraps";
  return node;
}

function bar(spec, parts, total) {
  const node = Object.assign(el(spec), { ariaHidden: "true" });
  for (const [tone, size] of Object.entries(parts)) {
    node.appendChild(el(`i.${tone}`)).style.width = `${((100 * size) / (total || 1)).toFixed(1)}%`;
  }
  return node;
}

const gauge = (parts, total, text) => el("div.gauge", bar("div.bar", parts, total), text);

function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value);
  return el("div.facts", ...given.map(([label, value]) => el("div", el("div.dim", label), value)));
}
