// The page's one state. The server owns it: each reply replaces it whole, and the address mirrors it.

import { addressOf, queryOf, routeOf } from "./address.js";
import { notify } from "./dom.js";
import { NoReply, operator, request, signed } from "./requests.js";

const POLL = 2000; // Milliseconds.
const GLANCE = 350; // A list that has come into sight cannot have been judged sooner.

// `view` is the server's description of the screen, and `open` the sighting that is shown over it.
export const state = { overview: null, screen: null, view: null, open: null };

const listeners = [];
let queue = Promise.resolve();
let waiting = 0;
let shownAt = -Infinity;
let shownAddress = "";
let isInDoubt = false; // A reply was lost, so the server may be ahead.
let trouble = ""; // What the last poll found.

// A listener is also told whether a decision brought the change about.
export const onChange = (listener) => listeners.push(listener);
export const startGlance = () => (shownAt = performance.now());
export const isBusy = () => waiting > 0;
const here = () => ({ screen: state.screen, id: state.view?.id, place: state.view?.place, open: state.open });

// Tasks take turns, so that replies cannot arrive out of order.
function perform(task) {
  document.body.ariaBusy = Boolean(++waiting);
  queue = queue.then(task).catch(recover).finally(() => (document.body.ariaBusy = Boolean(--waiting)));
  return queue;
}

// Say what went wrong, and show what the server holds.
async function recover(error) {
  notify(error.message);
  isInDoubt = error instanceof NoReply || error.status === 401;
  if (isInDoubt) return;
  for (const route of [...(state.screen ? [here()] : []), { screen: "picker" }]) {
    try {
      return await show(route, await read(route));
    } catch {
      isInDoubt = true;
    }
  }
}

function read({ screen, id, place = {} }) {
  if (screen === "searches") return request(`searches${queryOf({ ...place, operator: operator() })}`);
  return request((screen === "picker" ? "queries" : `searches/${id}`) + queryOf(place));
}

async function show({ screen, open = null }, view, { isStep = false, isDecision = false } = {}) {
  if (!state.overview || (view.version && view.version !== state.overview.version)) {
    state.overview = await request("overview");
  }
  Object.assign(state, { screen, view, open });
  isInDoubt = false;
  const address = addressOf(here());
  if (isDecision || address !== shownAddress) startGlance();
  shownAddress = address;
  if (isStep && address !== (location.hash || "#")) history.pushState({ open }, "", address);
  else history.replaceState(history.state, "", address);
  for (const listener of listeners) listener(isDecision);
}

// Tell the server where the operator is: `look`, `active` or `pause`.
export function report(kind, { id, place } = here(), options = {}) {
  return request(`searches/${id}/events`, { body: signed({ kind, place }), ...options });
}

async function visit(route, isStep) {
  notify("");
  if (state.view?.study && route.id !== state.view.id) await report("pause").catch(() => {});
  await show(route, await (route.screen === "search" ? report("look", route) : read(route)), { isStep });
}

export const go = (route) => perform(() => visit(route, true));
export const followAddress = (route = routeOf(location.hash)) => perform(() => visit(route, false));

// Move within the screen. `change` gets the place as it is when its turn comes.
export const move = (change) => perform(() => {
  const { place } = state.view;
  return visit({ ...here(), place: { ...place, page: 1, ...change(place) }, open: null }, true);
});

export const pause = () => perform(async () => state.view.study && show(here(), await report("pause")));
export const openSighting = (open) => perform(() => show({ ...here(), open }, state.view, { isStep: true }));

export function closeSighting() {
  if (history.state?.open) history.back();
  else perform(() => show({ ...here(), open: null }, state.view));
}

// A decision is never queued, since it would fall on a list that the operator has not seen.
function decide(task) {
  if (isBusy() || performance.now() - shownAt < GLANCE) return;
  notify("");
  return perform(task);
}

export const act = (action) => decide(async () => {
  const { id, place, revision } = state.view;
  const view = await request(`searches/${id}/events`, { body: signed({ ...action, place, revision }) });
  const isDecision = !["reject", "name", "take"].includes(action.kind); // Those leave the list in place.
  await show({ screen: "search" }, view, { isStep: !state.open, isDecision });
});

// `body` is a function, as cutting a crop from a photo takes a moment too.
export const start = (path, body) => decide(async () => {
  const view = await request(path, { body: await body() });
  await show({ screen: "search" }, view, { isStep: !state.open, isDecision: true });
});

export const erase = ({ id, at }) => perform(async () => {
  await request(`searches/${id}?at=${at}`, { method: "DELETE" });
  await refresh();
});

async function refresh(options) {
  await show(here(), await read(here()), options);
}

// Learn of other operators, a changed gallery and a restart.
export async function poll() {
  setTimeout(poll, POLL);
  if (isBusy() || document.hidden) return;
  const { view } = state;
  let status, found;
  try {
    status = await request(`status${view?.id ? `?search=${view.id}` : ""}`, { pauses: [] });
    found = status.problem ?? "";
  } catch (error) {
    if (error.status === 404 && view === state.view) return perform(refresh); // It has been erased.
    found = error.message;
  }
  if (isBusy() || view !== state.view) return;
  if (found || trouble || isInDoubt) notify((trouble = found));
  if (!status) return;
  if (!view) return followAddress();
  const hasChanged = "revision" in view && status.revision !== view.revision;
  if (isInDoubt || hasChanged || status.version !== state.overview.version) {
    perform(async () => {
      state.overview = await request("overview");
      await refresh();
      startGlance();
    });
  }
}
