// The two screens that lead to a search: the picker of crops, and the earlier searches.

import { card, cropPicture, drawCards, lookCloser, timeCaptions } from "./cards.js";
import { $, ask, cameraName, cameraOptions } from "./dom.js";
import { signed } from "./requests.js";
import { erase, go, move, start, state } from "./state.js";

export const searchFor = (id) => start("searches", () => signed({ id }));
export const searchPicture = ({ id, at }) => `api/searches/${id}/picture?at=${at}`;

export function drawPicker() {
  const { view, overview } = state;
  const select = $("#picker-camera");
  if (select.dataset.version !== overview.version) {
    select.replaceChildren(...cameraOptions(overview.query_cameras, "All"));
    select.dataset.version = overview.version;
  }
  select.value = view.place.camera ?? "";
  drawCards(view.cards.map((each) => card({
    id: each.id,
    picture: cropPicture(each.id, "queries"),
    label: `Search for the person in ${cameraName(each.camera)} ${timeCaptions(each).filter(Boolean).join(" ")}`,
    captions: [cameraName(each.camera), ...timeCaptions(each)],
    pick: () => searchFor(each.id),
    more: each.crops && lookCloser(each.id),
  })));
}

export function drawSearches() {
  const { view, overview } = state;
  $("#find").elements.text.value = view.place.text;
  drawCards(view.searches.map((search) => {
    const { id, name, owner, at } = search;
    const question = {
      title: `Erase search ${id}${name ? `, ${name}` : ""}?`,
      text: `${owner ? `It belongs to ${owner}. ` : ""}Its picture and decisions go for good. The gallery keeps its crops.`,
      yes: "Erase",
    };
    return card({
      id,
      picture: searchPicture(search),
      label: `Resume search ${id}`,
      badge: String(id),
      captions: [name ?? `Search ${id}`, owner, new Date(at * 1000).toLocaleString([], { dateStyle: "short", timeStyle: "short" })],
      pick: () => go({ screen: "search", id }),
      drop: !overview.study && [`Erase search ${id}`, () => ask(question, () => erase(search))],
    });
  }));
}

$("#picker-camera").onchange = ({ target: { value } }) => move(() => ({ camera: value || null }));
