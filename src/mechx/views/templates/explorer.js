"use strict";
const byId = (id) => document.getElementById(id);
const { nodes, edges, tokens, legend, captions } = JSON.parse(byId("data").textContent);
const [svg, panel, slider, search] = ["drawing", "panel", "threshold", "search"].map(byId);
const nodeNamed = new Map(nodes.map((node) => [node.name, node]));
const NODE = { width: 60, height: 22 };
const PORTS = { q: -14, k: 0, v: 14, in: 0 }; // where each input enters a node
const MOST_LISTED = 200;
const MOST_DASHED = 300; // dashes double the time of a frame, so more edges slide without them
let selected = null;

// Everything is built from elements and text nodes, so no name or token is ever read as markup.
function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const number = (value) => (value === null ? "–" : (value > 0 ? "+" : "") + Number(value.toPrecision(3)));
const isShown = (edge) => edge.rank >= slider.valueAsNumber;

function onActivate(element, action) {
  element.setAttribute("tabindex", 0);
  element.addEventListener("click", (event) => (event.stopPropagation(), action()));
  element.addEventListener("keydown", (event) => event.key === "Enter" && action());
}

function select(name) {
  selected = name;
  search.value = "";
  update();
  describe();
}

// The drawing

const xs = nodes.map((node) => node.x);
const box = { x: Math.min(...xs) - 45, y: Math.min(...nodes.map((node) => node.y)) - 25 };
box.width = Math.max(...xs, box.x + 600) + 45 - box.x;
box.height = 60 - box.y;
svg.setAttribute("viewBox", [box.x, box.y, box.width, box.height].join(" "));
svg.style.width = `clamp(${0.6 * box.width}px, 100%, ${box.width}px)`;
const [faintLayer, edgeLayer, nodeLayer, legendLayer] = ["faint", "edges", "nodes", "legend"].map((id) =>
  add(svg, "g", { id }),
);

edges.forEach((edge, rank) => {
  const [from, to] = [nodeNamed.get(edge.sender), nodeNamed.get(edge.receiver)];
  const [x1, y1, x2, y2] = [from.x, from.y - NODE.height / 2, to.x + PORTS[edge.input], to.y + NODE.height / 2];
  const bend = Math.min(70, (y1 - y2) / 2);
  edge.rank = rank;
  edge.path = add(edgeLayer, "path", {
    d: `M${x1},${y1} C${x1},${y1 - bend} ${x2},${y2 + bend} ${x2},${y2}`,
    fill: "none",
    stroke: edge.colour,
    "stroke-width": edge.width,
    "stroke-dasharray": edge.effect < 0 ? "6 4" : "none",
  });
  add(edge.path, "title", {}, `${edge.name} ${edge.effects.map(number).join(" / ")}`);
});

for (const node of nodes) {
  node.group = add(nodeLayer, "g", { class: "node", "data-name": node.name, role: "button" });
  const corner = { x: node.x - NODE.width / 2, y: node.y - NODE.height / 2 };
  node.box = add(node.group, "rect", { ...corner, ...NODE, rx: 6, fill: node.fill, stroke: "#57606a" });
  add(node.group, "text", { x: node.x, y: node.y + 4, "text-anchor": "middle" }, node.name);
  onActivate(node.group, () => select(selected === node.name ? null : node.name));
}

const keys = edges.some((edge) => edge.effect < 0) ? [...legend, ["negative", "#57606a", "6 4"]] : legend;
keys.forEach(([text, stroke, dashes = "none"], index) => {
  const x = box.x + 20 + (index * (box.width - 20)) / Math.max(keys.length, 4);
  add(legendLayer, "line", { x1: x, x2: x + 24, y1: 40, y2: 40, stroke, "stroke-width": 3, "stroke-dasharray": dashes });
  add(legendLayer, "text", { x: x + 30, y: 44 }, text);
});

// "a1" finds a1.h3 but not a10.h3, and "m0->" finds the edges out of m0.
function matches(edge, query) {
  const within = (name, part) =>
    !part || name === part || (name.startsWith(part) && !(/\d$/.test(part) && /\d/.test(name[part.length])));
  const [sender, receiver] = edge.name.split("->");
  const [first, second] = query.split("->").map((part) => part.trim());
  if (second !== undefined) return within(sender, first) && within(receiver, second);
  return within(sender, first) || within(receiver, first);
}

function focused() {
  const query = search.value.trim().toLowerCase();
  if (query) return (edge) => matches(edge, query);
  return selected ? (edge) => edge.sender === selected || edge.receiver === selected : null;
}

function update() {
  const inFocus = focused();
  const [present, lit] = [new Set(), new Set()];
  for (const edge of edges) {
    const state = !isShown(edge) ? "hidden" : !inFocus ? "plain" : inFocus(edge) ? "lit" : "faint";
    if (state !== "hidden") present.add(edge.sender).add(edge.receiver);
    if (state === "plain" || state === "lit") lit.add(edge.sender).add(edge.receiver);
    if (state === edge.state) continue;
    edge.state = state;
    edge.path.setAttribute("stroke-opacity", { plain: edge.opacity, lit: 1, faint: 0.06 * edge.opacity }[state] ?? 0);
    if (state === "hidden") edge.path.remove();
    else (state === "faint" ? faintLayer : edgeLayer).appendChild(edge.path);
  }
  for (const node of nodes) {
    node.group.setAttribute("display", present.has(node.name) || !edges.length ? "inline" : "none");
    node.group.setAttribute("opacity", lit.has(node.name) || !inFocus ? 1 : 0.3);
    node.box.setAttribute("stroke-width", node.name === selected ? 2.5 : 0.7);
  }
  const weakest = edges[slider.valueAsNumber];
  const [shown, all] = [edges.length - slider.valueAsNumber, edges.length].map((n) => n.toLocaleString("en"));
  let level = "";
  if (weakest && captions.length > 1) level = `, at least ${Number((100 * weakest.share).toPrecision(2))}% of the largest`;
  else if (weakest) level = `, |effect| ≥ ${Number(Math.abs(weakest.effect).toPrecision(3))}`;
  byId("count").textContent = `${shown} of ${all} edges${level}`;
}

// The panel

function table(title, rows) {
  if (!rows.length) return [];
  add(panel, "h3", {}, title + (rows.length > MOST_LISTED ? `, the ${MOST_LISTED} largest` : ""));
  const body = add(panel, "table");
  return rows.slice(0, MOST_LISTED).map(([name, ...values]) => {
    const row = add(body, "tr");
    [name, ...values.map(number)].forEach((text) => add(row, "td", {}, text));
    return row;
  });
}

function edgeTable(title, keep, leadsTo = "sender") {
  const listed = edges.filter(keep).reverse();
  table(`${title} (${listed.length})`, listed.map((edge) => [edge.name, ...edge.effects])).forEach((row, index) => {
    row.classList.toggle("below", !isShown(listed[index]));
    onActivate(row, () => select(listed[index][leadsTo]));
  });
  return listed.length;
}

function attention(pattern) {
  const first = tokens.length - pattern.length; // a long example keeps its last queries
  add(panel, "h3", {}, "Attention on the example");
  add(panel, "div", {}, "Point at a token to see where it looks.");
  const line = add(panel, "p", { id: "tokens" });
  const spans = tokens.map((token) => add(line, "span", {}, token));
  const lookFrom = (query) =>
    spans.forEach((span, key) => {
      const percent = pattern[query - first][key];
      span.style.background = `rgba(33, 102, 172, ${percent / 130})`;
      span.title = `${percent}%`;
      span.classList.toggle("query", key === query);
    });
  spans.slice(first).forEach((span, row) => span.addEventListener("pointerenter", () => lookFrom(first + row)));
  lookFrom(tokens.length - 1);
  const canvas = add(panel, "canvas", { width: tokens.length, height: pattern.length, title: "Rows are queries" });
  canvas.style.width = `${Math.min(14 * tokens.length, (220 * tokens.length) / pattern.length)}px`;
  const pixels = pattern.flat().flatMap((percent) => [33, 102, 172, 2.55 * percent]);
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels), tokens.length), 0, 0);
}

function describe() {
  panel.replaceChildren();
  if (search.value.trim()) return edgeTable("Matches", focused()) || add(panel, "p", {}, "No edge matches.");
  if (!selected) {
    add(panel, "p", {}, "Click a node for its details. Edges run upwards.");
    return edgeTable("Edges", () => true);
  }
  const node = nodeNamed.get(selected);
  const quoted = (pairs = []) => pairs.map(([token, logit]) => [JSON.stringify(token), logit]);
  add(panel, "h2", {}, node.name);
  if (node.pattern) attention(node.pattern);
  table("Promotes at the last token (logits)", quoted(node.promotes));
  table("Suppresses", quoted(node.suppresses));
  edgeTable("Edges in", (edge) => edge.receiver === selected);
  edgeTable("Edges out", (edge) => edge.sender === selected, "receiver");
  table(`Neurons (${node.neurons.length})`, node.neurons.map(([index, effect]) => [`${node.name}.n${index}`, effect]));
}

function exportDrawing() {
  const copy = svg.cloneNode(true);
  const hidden = `Shown here: ${byId("count").textContent}. The figures are the whole circuit's.`;
  const wrap = new RegExp(`\\S.{0,${Math.floor(box.width / 6.8)}}(?=\\s|$)|\\S+`, "g");
  const lines = [...captions, ...(slider.valueAsNumber ? [hidden] : [])].flatMap((text) => text.match(wrap));
  lines.forEach((line, index) => add(copy, "text", { x: box.x + 20, y: 70 + 16 * index }, line));
  copy.setAttribute("viewBox", [box.x, box.y, box.width, box.height + 10 + 16 * lines.length].join(" "));
  copy.setAttribute("style", "background: white");
  copy.querySelectorAll("[display=none]").forEach((element) => element.remove());
  const file = new Blob([new XMLSerializer().serializeToString(copy)], { type: "image/svg+xml" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "circuit.svg" }).click();
}

slider.max = Math.max(0, edges.length - 1);
slider.addEventListener("input", () => (svg.classList.toggle("busy", edges.length > MOST_DASHED), update()));
slider.addEventListener("change", () => (svg.classList.remove("busy"), describe()));
search.addEventListener("input", () => ((selected = null), update(), describe()));
svg.addEventListener("click", () => select(null));
byId("export").addEventListener("click", exportDrawing);
select(null);
