// Which partitions have a panel, and the list from which any other is a click away.

import { h, named } from "./dom.js";
import { badge, counted, rate, severity } from "./figures.js";

export const PANELS = 12; // beyond this many partitions, only one has a panel
const UNLISTED = 3; // so few need no list
const BY_NAME = new Intl.Collator("en", { numeric: true });

export const link = (name) => `#${new URLSearchParams({ partition: name })}`;
export const linked = () => new URLSearchParams(location.hash.slice(1)).get("partition");

/** Each partition's name and gravest finding: faults first, then slow stages, then the rest by name. */
export function ordered(status) {
  const gravest = new Map(status.diagnosis.map((finding, index) => [finding.partition, { finding, index }]).reverse());
  const place = (name) => {
    const { finding, index } = gravest.get(name) ?? {};
    return finding && severity(finding) === "fault" ? index : status.diagnosis.length + (finding ? 0 : 1);
  };
  return Object.keys(status.partitions)
    .sort((a, b) => place(a) - place(b) || BY_NAME.compare(a, b) || (a < b ? -1 : 1))
    .map((name) => ({ name, finding: gravest.get(name)?.finding }));
}

/** The partition in focus: the one that was clicked, or else the last one until another is worse off. */
export function focus(status, last) {
  const entries = ordered(status);
  const find = (name) => entries.find((entry) => entry.name === name);
  const tier = ({ finding }) => finding && severity(finding);
  const kept = entries.length > PANELS && find(last);
  return (find(linked()) ?? (kept && tier(kept) === tier(entries[0]) ? kept : entries[0]))?.name ?? null;
}

/** The names of the partitions that have a panel. */
export function shown(entries, focused) {
  const others = entries.length > PANELS ? [] : entries.map(({ name }) => name).filter((name) => name !== focused);
  return focused === null ? [] : [focused, ...others];
}

export function list(status, entries, focused) {
  if (entries.length <= UNLISTED) return null;
  const troubled = entries.filter(({ finding }) => finding).length;
  const item = ({ name, finding }) => {
    const partition = status.partitions[name];
    const state = partition.rate ? `${rate(partition.rate)} rows/s` : counted(partition.rows, "row");
    return h(
      `li.${finding ? severity(finding) : "calm"}`,
      h("a", { href: link(name), "aria-current": name === focused }, h("i.dot"), named(name), h("small", finding ? badge(finding) : state)),
    );
  };
  return h(
    "nav.panel",
    { "aria-label": "Partitions" },
    h(".title", h("b", counted(entries.length, "partition")), h("span.note", troubled ? `${troubled} with a finding` : "none with a finding")),
    h("ul.partitions", entries.map(item)),
  );
}
