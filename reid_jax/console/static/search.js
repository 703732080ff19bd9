// The screen of one search.

import { card, cropPicture, drawCards, lookCloser, timeCaptions } from "./cards.js";
import { $, ask, cameraName, clock, duration, element, elided, enable, notify, plural, shortened } from "./dom.js";
import { searchPicture } from "./picker.js";
import { operator } from "./requests.js";
import { act, move, openSighting, pause, state } from "./state.js";

const STATUS = { seen: "✓ seen here", absent: "✕ not here" };
const GUARDED = "In the CSV, text that starts with =, +, - or @ gets an apostrophe before it, so that no spreadsheet runs it. The JSON is exact.";

export const isMine = () => [null, operator()].includes(state.view.owner);
export const decision = (kind, { id, rank }) => () => act({ kind, id, rank });
const methodName = (name) => (name === "single" ? "no fusion" : name);

export function drawSearch(isDecision) {
  drawTools();
  drawRoute();
  drawCameras();
  const { hits, place } = state.view;
  drawCards(hits.map((hit) => {
    const node = card({
      id: hit.id,
      picture: cropPicture(hit.id),
      label: `Confirm rank ${hit.rank}`,
      badge: String(hit.rank),
      captions: [place.everywhere && cameraName(hit.camera), ...timeCaptions(hit), hit.distance?.toFixed(3)],
      pick: decision("confirm", hit),
      drop: [`Reject rank ${hit.rank}`, decision("reject", hit)],
      more: lookCloser(hit.id),
    });
    node.classList.toggle("match", Boolean(hit.match));
    return node;
  }), isDecision);
}

function drawTools() {
  const { id, name, owner, method, study, can_undo: canUndo, status, place } = state.view;
  $("#name").textContent = `${name ?? `Search ${id}`} ✎`;
  $("#take").hidden = isMine();
  $("#take span").textContent = `Take over from ${owner}`;
  $("#pause").hidden = !(isMine() && study);
  $("#method").hidden = !(isMine() && method);
  $("#method span").textContent = methodName(method);
  $("#undo").hidden = !isMine();
  $("#absent").hidden = !isMine() || place.everywhere;
  enable($("#name"), isMine());
  enable($("#undo"), canUndo);
  enable($("#absent"), !Object.hasOwn(status, place.camera));
}

function drawRoute() {
  const { view } = state;
  $("#query").src = searchPicture(view);
  $("#query").alt = view.erased ? "The query has been erased" : "The query";
  $("#route").replaceChildren(...view.route.map((stop) => {
    const where = stop.is_query && !stop.camera ? (view.erased ? "Erased" : "Uploaded") : cameraName(stop.camera);
    const gap = "gap" in stop && (stop.gap < 0 ? "at the same time" : `${duration(stop.gap)} later`);
    const onclick = () => stop.id && openSighting(stop.id);
    return element(
      "li",
      { className: stop.is_query ? "query" : "confirmed" },
      gap && element("small", { className: "gap" }, gap),
      element(
        "button",
        { className: "quiet", title: where, onclick },
        element("img", { src: stop.is_query ? searchPicture(view) : cropPicture(stop.id), alt: "" }),
        element("span", {}, element("span", {}, shortened(where, 24)), element("small", {}, clock(stop.first)), stop.is_query && element("small", {}, "the query")),
      ),
    );
  }));
}

function drawCameras() {
  const { view: { place, status, study, hits, missing, no_match: noMatch, can_undo: canUndo }, overview: { cameras } } = state;
  const statusOf = (name) => (Object.hasOwn(status, name) ? status[name] : "");
  const tabs = cameras.map(({ name, sightings }) => [name, cameraName(name), STATUS[statusOf(name)] ?? plural(sightings, "sighting")]);
  const open = cameras.filter(({ name }) => !statusOf(name)).length;
  if (!study) tabs.unshift([null, "All cameras", `${open} of ${cameras.length} open`]);

  // The buttons are kept from one drawing to the next, and with them the focus.
  const strip = $("#cameras");
  while (strip.children.length > tabs.length) strip.lastChild.remove();
  tabs.forEach(([camera, title, caption], index) => {
    const tab = strip.children[index] ?? strip.appendChild(element("button"));
    const isCurrent = camera === place.camera;
    const onclick = () => move(() => ({ camera, everywhere: camera === null }));
    Object.assign(tab, { title, onclick, className: camera === null ? "all" : statusOf(camera), ariaCurrent: isCurrent, tabIndex: isCurrent ? 0 : -1 });
    tab.replaceChildren(elided("span", title), element("small", {}, caption));
    if (isCurrent) $("#list-name").replaceChildren(elided("span", title));
  });
  $("[aria-current=true]", strip)?.scrollIntoView({ block: "nearest", inline: "center" });

  const isDone = !open && canUndo; // The query's own camera may be the only one.
  $("#verdict").className = missing || (noMatch && !isDone) ? "doubt" : "";
  $("#verdict").textContent = missing ? `Left out for a missing picture: ${plural(missing, "sighting")}.`
    : isDone ? "Every camera is settled."
    : noMatch ? "No sure match: a stranger could come this near."
    : hits[0]?.match ? "Best first. A green edge marks a likely match."
    : "Best first. Choose a picture to confirm it.";
}

export const turnCamera = (by) => move(({ camera }) => {
  const names = state.overview.cameras.map(({ name }) => name);
  const index = camera === null ? Math.min(by, 0) : names.indexOf(camera) + by;
  return { camera: names.at(index % names.length), everywhere: false };
});
export const toggleAllCameras = () => state.view.study || move(({ everywhere }) => ({ camera: null, everywhere: !everywhere }));

function download(format) {
  element("a", { href: `api/searches/${state.view.id}/export?format=${format}`, download: "" }).click();
  notify(format === "csv" ? GUARDED : "", "note");
}

$("#absent").onclick = () => act({ kind: "absent" });
$("#undo").onclick = () => act({ kind: "undo" });
$("#take").onclick = () => act({ kind: "take" });
$("#pause").onclick = pause;
$("#export-csv").onclick = () => download("csv");
$("#export-json").onclick = () => download("json");
$("#name").onclick = () => {
  const field = element("input", { value: state.view.name ?? "", maxLength: 200 });
  ask({ title: "Name this search", field, yes: "Save" }, (name) => act({ kind: "name", name }));
};
$("#method").onclick = () => {
  const options = state.overview.methods.map((name) => new Option(methodName(name), name));
  const field = element("select", { size: Math.min(options.length + 1, 12) }, ...options);
  field.value = state.view.method;
  const text = "How the query and the confirmed sightings are fused, and compared with the gallery.";
  ask({ title: "Method", text, field, yes: "Use it" }, (method) => act({ kind: "method", method }));
};
