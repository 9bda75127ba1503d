// Numbers as people read them, and the few that the page derives from a snapshot.

export const count = (value) => value.toLocaleString("en", { maximumFractionDigits: 0 });
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(share * 100)}%`;
export const brief = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
export const sum = (values) => values.reduce((total, value) => total + value, 0);

export function rate(value) {
  return value >= 100 || !value ? count(value) : value.toFixed(value >= 1 ? 1 : 2);
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const value = bytes / 1024 ** power;
  return `${value >= 100 ? Math.round(value) : +value.toPrecision(3)} ${["B", "KB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  const [unit, length] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, span]) => seconds >= 2 * span) ?? ["s", 1];
  return `${Math.round(seconds / length)} ${unit}`;
}

const BADGES = {
  failed: "failed",
  silent_host: "unreachable",
  unknown_partition: "no rows",
  unknown_field: "unknown field",
  unknown_tag: "unknown tag",
  abandoned_feed: "feed abandoned",
  no_consumer: "no consumer",
  absent_rank: "rank missing",
  stalled_task: "stalled",
  full: "blocked",
  no_places: "blocked",
  dropped_rows: "drops rows",
  slow_rank: "slow rank",
};

export const badge = (finding) => BADGES[finding.kind] ?? "slow stage";

/** A slow stage, or one that drops rows, is a matter of degree. Anything else will not pass by itself. */
export const severity = (finding) => (/^(slow|dropped)_/.test(finding.kind) ? "slow" : "fault");

/** A task keeps its colour in the flow, the table and the plots. */
export const colour = (partition, task) => `c${(Object.keys(partition.tasks).indexOf(task) % 5) + 1}`;
