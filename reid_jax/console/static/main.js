// Draws the state, and joins the page's parts.

import { drawPlace, focusCard } from "./cards.js";
import { $, $$, ask, element, notify } from "./dom.js";
import "./input.js";
import { drawPicker, drawSearches } from "./picker.js";
import { operator } from "./requests.js";
import { openScene } from "./scene.js";
import { drawSearch } from "./search.js";
import { drawSighting } from "./sighting.js";
import { followAddress, go, onChange, poll, startGlance, state } from "./state.js";
import { drawPause } from "./study.js";

const SCREENS = { picker: drawPicker, searches: drawSearches, search: drawSearch };
let pickerPlace = {};

onChange((isDecision) => {
  const { screen, view } = state;
  for (const main of $$("main")) main.hidden = main.id !== screen;
  for (const hint of $$("[data-screens]")) {
    hint.hidden = !hint.dataset.screens.split(" ").includes(screen) || Boolean(view.study && "notInAStudy" in hint.dataset);
  }
  if (screen === "picker") pickerPlace = view.place;
  document.title = `${screen === "search" ? `${view.name ?? `Search ${view.id}`} · ` : ""}reid-jax console`;
  $("#operator").textContent = operator();
  drawPlace();
  drawSighting();
  drawPause();
  SCREENS[screen](isDecision);
});

$("#new").onclick = () => go({ screen: "picker", place: pickerPlace });
$("#earlier").onclick = () => go({ screen: "searches" });
$("#upload").onclick = () => $("#file").click();
$("#file").onchange = ({ target }) => {
  if (target.files.length) openScene(target.files[0]);
  target.value = "";
};
$("#operator").onclick = () => {
  const field = element("input", { value: operator(), maxLength: 100, required: true });
  const text = "The searches that you start are yours under this name. Others must take them over to change them.";
  ask({ title: "Your name", text, field, yes: "Save" }, (name) => {
    localStorage.operator = name.trim();
    followAddress();
  });
};
$("#notice").onclick = () => notify("");

for (const dialog of $$("dialog")) {
  $(".close", dialog).onclick = () => dialog.close();
  dialog.addEventListener("close", () => {
    startGlance();
    if (!document.activeElement.closest("main:not([hidden]), header")) focusCard();
  });
}

addEventListener("popstate", () => {
  for (const dialog of $$("#question, #scene")) dialog.close();
  followAddress();
});
followAddress();
poll();
