// A partition as a flow: from its producers, through its fields, to the tasks that read them.

import { h, meter, named, patch, prose, svg } from "./dom.js";
import { badge, colour, count, counted, percent, rate, severity, sum } from "./figures.js";

const FIELDS_SHOWN = 6;
const STAGE_WIDTH = 164; // the least at which names and figures can be read
const FIELDS_WIDTH = 124;
const GAP = 44;
const MARGINS = 106; // of the page and the flow

/** `blocked` gives what a task's own puts wait for, with each cause's share of the time. */
export function flow(partition, findings, blocked) {
  const columns = [];
  const nodes = graph(partition, findings, blocked).sort((a, b) => a.last - b.last);
  for (const node of nodes) (columns[node.depth] ??= []).push(node);
  const drawn = columns.filter(Boolean).map((column) => h(".column", column.map(card)));
  const room = document.getElementById("page").clientWidth;
  const widths = drawn.map((column) => (column.querySelector(".stage") ? STAGE_WIDTH : FIELDS_WIDTH));
  const shape = sum(widths) + GAP * (drawn.length - 1) + MARGINS > room ? "down" : drawn.length < 4 ? "short" : "";
  return h(`.flow.${shape}`, svg("svg.edges", { "aria-hidden": "true" }), drawn);
}

/** The nodes, each with its depth and its inputs. Fields that share a writer share a node. */
function graph(partition, findings, blocked) {
  const nodes = [];
  const add = (view, inputs = []) => (nodes.push({ id: nodes.length, view, inputs, last: false }), nodes.at(-1));
  const blame = (test) => findings.find(test);

  const source = add(producers(partition, blame((finding) => !finding.task && finding.kind !== "slow_field")));
  const tasks = new Map(
    Object.entries(partition.tasks).map(([name, task]) => [
      name,
      add(stage(name, task, colour(partition, name), blocked(name), blame((finding) => finding.task === name))),
    ]),
  );
  const holders = new Map();
  const byWriter = Map.groupBy(Object.entries(partition.fields), ([, field]) => field.writer);
  const order = ([writer]) => (tasks.get(writer) ?? source).id; // as their writers lie, so that no edges cross
  for (const [writer, fields] of [...byWriter].sort((a, b) => order(a) - order(b))) {
    const slow = blame((finding) => fields.some(([name]) => name === finding.field));
    const node = add(held(fields, partition.rows, slow), [tasks.get(writer) ?? source]);
    for (const [name] of fields) holders.set(name, node);
  }
  const base = byWriter.has(null) ? holders.get(byWriter.get(null)[0][0]) : source;
  for (const [name, node] of tasks) {
    const wanted = partition.tasks[name].fields;
    const unwritten = wanted.filter((field) => !holders.has(field));
    node.inputs = [...new Set([base, ...wanted.map((field) => holders.get(field))])].filter(Boolean);
    node.last = unwritten.length > 0; // beside the field that it awaits, so that no edges cross
    if (node.last) node.inputs.push(Object.assign(add(awaited(unwritten)), { depth: 1 }));
  }
  for (const node of nodes) place(node, new Set());
  return nodes;
}

/** Give a node its depth, and keep only the inputs that no other input implies. */
function place(node, path) {
  if (node.ancestors) return;
  path.add(node);
  const inputs = node.inputs.filter((input) => !path.has(input)); // tasks may write for each other
  for (const input of inputs) place(input, path);
  path.delete(node);
  const implied = new Set(inputs.flatMap((input) => [...input.ancestors]));
  node.inputs = inputs.filter((input) => !implied.has(input));
  node.ancestors = new Set([...implied, ...inputs]);
  node.depth ??= Math.max(-1, ...inputs.map((input) => input.depth)) + 1;
}

function card({ id, view, inputs }) {
  view.dataset.node = id;
  view.dataset.inputs = inputs.map((input) => input.id).join(" ");
  return view;
}

function frame(kind, finding, ...content) {
  return h(`.node.${kind}.${finding ? severity(finding) : ""}`, finding && h("span.badge", badge(finding)), content);
}

/** A line for each cause of waiting, with its own share of the time. */
function waits(shares) {
  const notable = shares.filter(([, share]) => share >= 0.005).sort(([, a], [, b]) => b - a);
  return notable.map(([cause, share], index) => h("p.note.cause", prose(`${index ? "and" : "waits"} ${percent(share)} for ${cause}`)));
}

const throughput = (value) => h("p.rate", h("b", rate(value)), " rows/s");

function producers(partition, finding) {
  const sources = partition.sources.map(([, task]) => task).join(", ");
  const share = partition.blocked_share;
  const lines = waits(Object.entries(partition.blocked_for));
  return frame(
    "stage.c0",
    finding,
    h(".heading", h("h3", h("i.dot"), "Producers"), h("p.note", sources ? named(`task ${sources}`) : partition.sealed ? "sealed" : `${count(partition.put)} put`)),
    throughput(partition.rate),
    meter(partition.rate || share ? 1 - share : 0),
    lines.length ? lines : h("p.note.cause", partition.rate ? "never blocked" : "idle"),
  );
}

function stage(name, task, hue, blocked, finding) {
  const shares = [...Object.entries(task.waited_for), ...Object.entries(blocked)];
  const isStalled = finding?.kind === "stalled_task";
  const lines = task.consumers && !isStalled ? waits(shares) : [];
  const ranks = task.ranks.length + task.absent_ranks.length;
  const consumers = counted(ranks || task.consumers, ranks ? "rank" : "consumer");
  return frame(
    `stage.${hue}`,
    finding,
    h(".heading", h("h3", h("i.dot"), named(name)), h("p.note", task.absent_ranks.length ? `${count(task.ranks.length)} of ${consumers}` : consumers)),
    throughput(task.rate),
    meter(task.consumers && !isStalled ? 1 - sum(shares.map(([, share]) => share)) : 0),
    lines.length ? lines : h("p.note.cause", isStalled ? "begins no step" : task.consumers ? "never waits" : "not running"),
  );
}

function held(fields, rows, finding) {
  const shown = [...fields];
  if (shown.length > FIELDS_SHOWN) shown.sort(([, a], [, b]) => a.rows - b.rows);
  const more = shown.splice(FIELDS_SHOWN).length;
  const line = ([name, field]) =>
    h(
      ".field",
      { title: `${name}: ${field.type}, in ${count(field.rows)} of ${counted(rows, "row")}, ${rate(field.rate)} a second` },
      named(name),
      h("span.figure", rows ? percent(field.rows / rows) : "–"),
      meter(rows && field.rows / rows),
    );
  return frame("fields", finding, shown.map(line), more && h("p.note", `and ${count(more)} more`));
}

function awaited(names) {
  return frame("fields.unwritten", null, names.map((name) => h(".field", named(name))), h("p.note", "never written"));
}

/** Join the nodes where the browser has laid them out: across, or downwards in a narrow window. */
export function connect(element) {
  const origin = element.getBoundingClientRect();
  const down = element.matches(".down");
  const port = (node, side) => {
    const { left, top, width, height } = node.getBoundingClientRect();
    const [x, y] = down ? [width / 2, side * height] : [side * width, height / 2];
    return [left - origin.left + x, top - origin.top + y];
  };
  const paths = [...element.querySelectorAll(".node")].flatMap((node) =>
    node.dataset.inputs.split(" ").filter(Boolean).map((id) => {
      const from = element.querySelector(`[data-node="${id}"]`);
      const d = arrow(port(from, 1), port(node, 0), down);
      return svg(from.matches(".unwritten") ? "path.unwritten" : "path", { d });
    }),
  );
  patch(element.querySelector(".edges"), paths);
}

function arrow([x0, y0], [x1, y1], down) {
  if (down) {
    const middle = (y0 + y1 - 8) / 2;
    return `M${x0},${y0} C${x0},${middle} ${x1},${middle} ${x1},${y1 - 8} v6 m-3.5,-4 l3.5,4 l3.5,-4`;
  }
  const middle = (x0 + x1 - 8) / 2;
  return `M${x0},${y0} C${middle},${y0} ${middle},${y1} ${x1 - 8},${y1} h6 m-4,-3.5 l4,3.5 l-4,3.5`;
}
