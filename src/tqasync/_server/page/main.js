// Asks the controller for a snapshot every second while the page is in view, and shows it.

import { patch } from "./dom.js";
import { connect } from "./flow.js";
import { focus, PANELS } from "./partitions.js";
import { SECONDS } from "./plots.js";
import { view } from "./view.js";

const INTERVAL = 1000;
const PER_PARTITION = 10; // the controller answers nobody else while it makes a snapshot
const PATIENCE = 5000;

const state = { link: "waiting", status: null, seen: null, ago: null, focused: null };

/** The link carries the token in its fragment, which no request holds. It leaves the address bar. */
function token() {
  const [, given] = location.hash.match(/^#token=(.+)/) ?? [];
  if (given) {
    sessionStorage.setItem("token", given);
    history.replaceState(null, "", location.pathname);
  }
  return sessionStorage.getItem("token");
}

const partitionCount = () => Object.keys(state.status?.partitions ?? {}).length;

/** Unless the request names a partition, the controller gives the history of the gravest few. */
function query() {
  return new URLSearchParams({ history: partitionCount() > PANELS ? state.focused : "" });
}

async function ask() {
  const bearer = token();
  if (!bearer) return { link: "anonymous", status: null };
  try {
    const response = await fetch(`status?${query()}`, {
      headers: { Authorization: `Bearer ${bearer}` },
      signal: AbortSignal.timeout(PATIENCE),
    });
    if (response.status === 401) return { link: "refused", status: null };
    if (response.ok) return { link: "live", status: await response.json(), seen: new Date() };
  } catch {
    // No answer, or half of one: the controller is gone.
  }
  return { link: "lost" };
}

function render(changes) {
  Object.assign(state, changes);
  if (state.status) state.focused = focus(state.status, state.focused);
  patch(document.getElementById("page"), view(state));
  for (const flow of document.querySelectorAll(".flow")) connect(flow);
  document.title = `${document.querySelector("h1").textContent} · tqasync`;
}

function point({ target, clientX }) {
  const box = target.closest?.(".chart")?.getBoundingClientRect();
  const ago = box ? Math.max(Math.round(((box.right - clientX) / box.width) * (SECONDS - 1)), 0) : null;
  if (ago !== state.ago) render({ ago });
}

const next = (target, event) => new Promise((resolve) => target.addEventListener(event, resolve, { once: true }));

addEventListener("resize", () => render({}));
addEventListener("hashchange", () => {
  render({});
  document.querySelector("section.panel > .title")?.scrollIntoView({ block: "nearest" });
});
addEventListener("pointermove", point);
render({});
for (;;) {
  if (document.hidden) await next(document, "visibilitychange");
  try {
    render(await ask());
  } catch (error) {
    // Figures that stand still must never pass for live ones.
    reportError(error);
    render({ link: "foreign", status: null });
  }
  const pause = Math.max(INTERVAL, PER_PARTITION * partitionCount());
  await new Promise((resolve) => {
    setTimeout(resolve, pause);
    addEventListener("hashchange", resolve, { once: true, signal: AbortSignal.timeout(pause) }); // to fill the new panel's plots
  });
}
