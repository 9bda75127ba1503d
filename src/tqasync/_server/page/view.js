// The whole page, as a function of the latest snapshot and of the connection's state.

import { h, meter, named, prose } from "./dom.js";
import { colour, count, counted, duration, severity, size, sum } from "./figures.js";
import { flow } from "./flow.js";
import * as partitions from "./partitions.js";
import { plots } from "./plots.js";

const FINDINGS_SHOWN = 6; // at the top. The others are in their partitions' panels.

export function view({ link, status, seen, ago, focused }) {
  return [header(link, status), h("main", verdict(link, status, seen), status && body(link, status, ago, focused))];
}

function header(link, status) {
  const share = status && status.bytes / status.capacity;
  return h(
    "header",
    h("span.brand", h("img", { src: "page/icon.svg", alt: "" }), h("b", "tqasync"), h("span.host", location.host)),
    status &&
      h(
        "span.memory",
        meter(share, share > 0.9 ? "slow" : "c0"),
        h("span", h("b", size(status.bytes)), ` of ${size(status.capacity)}`),
      ),
    h(`span.link.${link}`, h("i.dot"), { live: "Live", lost: "Offline", foreign: "Offline", waiting: "Connecting" }[link] ?? "Locked"),
  );
}

function verdict(link, status, seen) {
  const banner = (kind, headline, detail, ...more) =>
    h(`section.verdict.${kind}`, h(".headline", { role: "status" }, h("h1", headline)), h("p", detail), more);
  const where = "Open the link that tqasync serve prints, or the queue's page_url.";
  if (link === "anonymous") return banner("plain", "This page needs the queue's token", where);
  if (link === "refused") return banner("fault", "The controller refused the token", where);
  if (link === "foreign") return banner("fault", "This snapshot cannot be shown", "The controller may be of another release: reload the page.");
  if (link === "waiting") return banner("plain", "Connecting", "Asking the controller how the queue stands.");
  if (link === "lost") {
    const last = seen ? `These figures are from ${seen.toLocaleTimeString()}. ` : "";
    return banner("fault", "The controller does not answer", `${last}This page goes on when it returns.`);
  }
  const [first, ...others] = status.diagnosis;
  if (first) {
    const hidden = others.splice(FINDINGS_SHOWN - 1).length;
    const list = others.length && h("ul.findings", others.map(line), hidden && h("li", `and ${count(hidden)} more, each with its partition`));
    return banner(severity(first), summary(first), reason(first, sentence), list);
  }
  if (!Object.keys(status.partitions).length) {
    return banner("plain", "The queue is empty", "A partition shows here as soon as it is used.");
  }
  return banner("calm", "Nothing is held up", "No stage has slowed the job for long in the last minute.");
}

const sentence = (text) => prose(text.replace(/^(?!dp_rank)[a-z]/, (letter) => letter.toUpperCase()));
const summary = (finding) => h("a", { href: partitions.link(finding.partition) }, sentence(finding.summary));
// A producer's error is its own text, and quotes no names.
const reason = (finding, show) => (finding.kind === "failed" ? finding.reason : show(finding.reason));
const line = (finding) => h(`li.${severity(finding)}`, h("i.dot"), h("span", h("b", summary(finding)), ": ", reason(finding, prose)));

function body(link, status, ago, focused) {
  const entries = partitions.ordered(status);
  const units = Object.entries(status.units);
  return h(
    link === "live" ? ".panels" : ".panels.stale",
    partitions.list(status, entries, focused),
    partitions.shown(entries, focused).map((name) => panel(name, status.partitions[name], status, ago)),
    units.length > 1 && h("section.panel", h(".title", h("h2", "Storage units")), h("ul.units", units.map(unit))),
  );
}

function panel(name, partition, status, ago) {
  const findings = status.diagnosis.filter((finding) => finding.partition === name);
  const unlisted = status.diagnosis.slice(FINDINGS_SHOWN).filter((finding) => finding.partition === name);
  const blocked = (task) => {
    const fed = Object.values(status.partitions).filter((target) => target.sources.some(([from, by]) => from === name && by === task));
    return fed.sort((a, b) => b.blocked_share - a.blocked_share)[0]?.blocked_for ?? {};
  };
  const facts = [
    [count(partition.rows), partition.rows === 1 ? " row" : " rows"],
    [size(partition.bytes), ""],
    partition.version && [count(partition.version), "", "version "],
    partition.rows && [duration(partition.age), "", "oldest row "],
  ];
  return h(
    "section.panel",
    h(
      ".title",
      h("h2", named(name)),
      partition.sealed && h("span.chip", partition.error === null ? "sealed" : "failed"),
      h("ul.facts", facts.filter(Boolean).map(([figure, after, before]) => h("li", before, h("b", figure), after))),
    ),
    unlisted.length && h("ul.findings", unlisted.map(line)),
    flow(partition, findings, blocked),
    plots(partition, ago),
    Object.keys(partition.tasks).length && h(".scroll", table(partition)),
  );
}

function table(partition) {
  const titles = ["Task", "Pending", "Ready", "Leased", "Done", "Redelivered", "Dropped"];
  const cell = (column, value, ...before) => h(value ? "td" : "td.zero", { "data-title": titles[column] }, before, count(value));
  const row = ([name, task]) => {
    const dropped = Object.entries(task.dropped);
    const reasons = dropped.map(([reason, rows]) => (dropped.length > 1 ? `${count(rows)} ${reason}` : reason));
    return h(
      "tr",
      h(`th.${colour(partition, name)}`, { scope: "row" }, h("span", h("i.dot"), named(name), task.epoch && h("small", `epoch ${task.epoch}`))),
      [task.pending, task.ready, task.leased, task.done, task.redelivered].map((value, index) => cell(index + 1, value)),
      cell(6, sum(Object.values(task.dropped)), dropped.length && h("small", reasons.join(", "))),
    );
  };
  return h(
    "table",
    h("thead", h("tr", titles.map((title) => h("th", { scope: "col" }, title)))),
    h("tbody", Object.entries(partition.tasks).map(row)),
  );
}

function unit([id, { host, bytes, capacity }]) {
  return h(
    "li",
    h("span", h("b", id), " ", named(host)),
    meter(capacity && bytes / capacity, "c0"),
    h("span.note", size(bytes), capacity && ` of ${size(capacity)}`),
  );
}
