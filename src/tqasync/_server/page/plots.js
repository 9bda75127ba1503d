// The last two minutes of a partition, and how far its ranks are behind.

import { h, named, svg } from "./dom.js";
import { brief, colour, rate, size, sum } from "./figures.js";
import { ranks } from "./ranks.js";

export const SECONDS = 120;
const SMOOTHING = 10; // seconds: rows move in steps, which would drown the trend
const NO_HISTORY = { put: [], bytes: [], done: {}, staleness: {} }; // until the next snapshot

/** `ago` is the second that the pointer is over, counted back from now. */
export function plots(partition, ago) {
  const { capacity } = partition;
  const history = partition.history ?? NO_HISTORY;
  const ofTasks = (values) =>
    Object.keys(partition.tasks)
      .filter((name) => Object.hasOwn(values, name))
      .map((name) => ({ name, hue: colour(partition, name), values: values[name] }));
  const flows = [{ name: "put", hue: "c0", values: history.put }, ...ofTasks(history.done)];
  const memory = { name: "held", hue: "c0", values: history.bytes, area: true };
  const full = Math.max(...history.bytes) > capacity / 4;
  return h(
    ".plots",
    plot("Throughput", "rows/s", flows.map(smoothed), ago, { show: rate }),
    plot("Memory", `of ${size(capacity)}`, [memory], ago, { show: size, tick: size, least: full ? capacity : 0, base: 2 }),
    plot("Staleness", "versions behind", ofTasks(history.staleness), ago, { show: (value) => value.toFixed(1), least: 2 }),
    ranks(partition),
  );
}

function smoothed(series) {
  const mean = (values) => sum(values) / values.length;
  const values = series.values.map((_, end, all) => mean(all.slice(0, Math.max(end + 1, SMOOTHING)).slice(-SMOOTHING)));
  return { ...series, values };
}

function ceiling(value, base) {
  const unit = base ** Math.floor(Math.log(value) / Math.log(base));
  const factors = unit < 10 ? [1, 2, 4, 6, 8, 10] : [1, 1.5, 2, 3, 4, 6, 8, 10];
  return unit * factors.find((factor) => factor * unit >= value);
}

function plot(title, unit, series, ago, { show, tick = brief, least = 0, base = 10 }) {
  const highest = Math.max(...series.flatMap((curve) => curve.values), 0);
  const top = least >= highest ? least || 2 : ceiling(highest, base);
  const shapes = series.filter((curve) => curve.values.length > 1).map(({ hue, values, area }) => {
    const first = SECONDS - values.length + 1;
    const line = values.map((value, index) => `${first + index},${(100 * (1 - value / top)).toFixed(1)}`).join(" ");
    return [
      area && svg(`polygon.${hue}`, { points: `${first},100 ${line} ${SECONDS},100` }),
      svg(`polyline.${hue}`, { points: line }),
    ];
  });
  const entry = ({ name, hue, values }) => {
    const value = values.at(-1 - (ago ?? 0));
    return h(`li.${hue}`, h("i.dot"), named(name), h("span.figure", value === undefined ? "–" : show(value)));
  };
  const ticks = [top, top / 2].map(tick);
  return h(
    "figure",
    { style: `--gutter: ${7 * Math.max(...ticks.map((tick) => tick.length)) + 6}px` },
    h("figcaption", h("b", title), " ", unit),
    h(
      ".chart",
      h(".scale", ticks.map((tick) => h("p", h("span", tick)))),
      svg(
        "svg",
        { viewBox: `1 0 ${SECONDS - 1} 100`, preserveAspectRatio: "none", role: "img", "aria-label": title },
        shapes,
        ago !== null && svg("path.pointer", { d: `M${SECONDS - ago},0 v100` }),
      ),
    ),
    h(".axis", h("span", "2 min ago"), h("span", ago ? `${ago} s ago` : "now")),
    h("ul.legend", { style: `--entry: ${Math.max(0, ...series.map(({ name }) => name.length)) + 7}ch` }, series.map(entry)),
  );
}
