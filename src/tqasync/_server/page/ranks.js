// How far a partition's ranks are behind. Ranks that are level share a line.

import { h, meter, named } from "./dom.js";
import { colour, count, counted, rate } from "./figures.js";

const LINES_SHOWN = 5; // for each task
const RANGES_SHOWN = 3;

export function ranks(partition) {
  const ranked = Object.entries(partition.tasks).filter(([, task]) => task.ranks.length);
  const longest = ranked.flatMap(([, task]) => task.ranks).reduce((most, rank) => Math.max(most, rank.lag), 4);
  const block = ([name, task]) => [
    ranked.length > 1 && h("p.note", named(name)),
    h(`ul.ranks.${colour(partition, name)}`, lines(task, longest)),
  ];
  return h(
    "figure",
    h("figcaption", h("b", "Rank lag"), " steps behind"),
    ranked.length ? ranked.map(block) : h("p.empty", "No consumer has a rank."),
  );
}

function lines(task, longest) {
  const absent = task.absent_ranks.map(([dp_rank, replica]) => ({ dp_rank, replica }));
  const replicated = [...task.ranks, ...absent].some((rank) => rank.replica);
  const levels = [...Map.groupBy(task.ranks, (rank) => rank.lag)].sort(([a], [b]) => b - a);
  const hidden = levels.splice(LINES_SHOWN - 1, Math.max(levels.length - LINES_SHOWN, 0)).flatMap(([, peers]) => peers);
  const line = ([lag, peers]) => {
    const hosts = [...new Set(peers.map((rank) => rank.host))];
    const step = peers[0].step === null ? "no step yet" : `step ${count(peers[0].step)}`;
    const pace = peers.reduce((most, rank) => Math.max(most, rank.pace), 0);
    const isAll = peers.length > 1 && peers.length === task.ranks.length + absent.length;
    return h(
      "li",
      { title: `On ${hosts.join(", ")}; up to ${rate(pace)} s a step` },
      h("i.dot"),
      h("span.figure", isAll ? `all ${counted(peers.length, "rank")}` : label(peers, replicated)),
      lag ? [meter(lag / longest), h("span.figure", count(lag))] : h("span.state", peers.length > 1 ? "level" : levels.length > 1 ? "leads" : ""),
      h("span.where", `${step} · `, hosts.length > 1 ? counted(hosts.length, "host") : named(hosts[0])),
    );
  };
  const drawn = levels.map(line);
  if (hidden.length) drawn.splice(-1, 0, h("li", h("span.where", `${counted(hidden.length, "rank")} in between`)));
  return [absent.length && h("li.fault", h("i.dot"), h("span.figure", label(absent, replicated)), h("span.state", "absent")), drawn];
}

/** "ranks 0–2, 5", or "rank 1.0" with a replica. */
function label(peers, replicated) {
  const ranges = [];
  for (const { dp_rank, replica } of peers) {
    const name = replicated ? `${dp_rank}.${replica}` : dp_rank;
    if (!replicated && ranges.at(-1)?.at(-1) === dp_rank - 1) ranges.at(-1).push(name);
    else ranges.push([name]);
  }
  const more = ranges.splice(RANGES_SHOWN).flat().length;
  const spans = ranges.map((range) => (range.length > 1 ? `${range[0]}–${range.at(-1)}` : range[0]));
  return `rank${peers.length > 1 ? "s" : ""} ${spans.join(", ")}${more ? ` and ${count(more)} more` : ""}`;
}
