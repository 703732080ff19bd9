// The grid of cards that every screen has, with its pager and its time window.

import { $, $$, clock, duration, element, elided, enable } from "./dom.js";
import { move, openSighting, state } from "./state.js";

let drawn = null; // Which list is on the screen.

const picks = () => $$("main:not([hidden]) .pick");
export const cropPicture = (id, kind = "crops") => `api/${kind}/${encodeURIComponent(id)}/picture`;

// `drop` and `more` are the labels and actions of the two small buttons, where it has them.
export function card({ id, picture, label, badge, captions, pick, drop, more }) {
  const button = (className, sign, [ariaLabel, onclick]) =>
    element("button", { className, ariaLabel, title: ariaLabel, tabIndex: -1, onclick }, sign);
  const lines = captions.filter(Boolean).map((text) => elided("small", text));
  const node = element(
    "div",
    { className: "card" },
    element("button", { className: "pick", ariaLabel: label, onclick: pick }, element("img", { src: picture, alt: "" }), ...lines),
    badge && element("b", {}, badge),
    (drop || more) && element("div", {}, more && button("more", "⋯", more), drop && button("drop", "✕", drop)),
  );
  node.dataset.id = id;
  return node;
}

export const lookCloser = (id) => ["Look closer", () => openSighting(id)];

// When a sighting began, and how long it lasted. The day is left out where there is only one.
export function timeCaptions({ first, last }) {
  const day = (seconds) => clock(seconds).split(" ").slice(0, -1).join();
  const isOneDay = new Set(state.overview.times?.map(day)).add(day(first)).size === 1;
  return [!isOneDay && day(first), clock(first).split(" ").at(-1), last - first >= 1 && `for ${duration(last - first)}`];
}

// The focus stays on any control that the keyboard is using. Otherwise it goes to the cards.
export function drawCards(cards, isDecision) {
  const { screen, view } = state;
  const grid = $(`#${screen} .grid`);
  const list = JSON.stringify([screen, view.id, view.place]);
  const isNew = list !== drawn || isDecision;
  const focused = document.activeElement;
  const [index, id] = [picks().indexOf($(".pick", focused.closest(".card") ?? focused)), focused.closest(".card")?.dataset.id];
  const inControl = focused.matches("main:not([hidden]) :not(.card *)") && (!isDecision || focused.matches(":focus-visible"));
  drawn = list;
  grid.replaceChildren(...cards);
  if (isNew) grid.scrollTop = 0;
  if (inControl || $("dialog[open]")) return;
  const same = cards.findIndex((each) => each.dataset.id === id);
  focusCard(isNew ? 0 : same < 0 ? index : same);
}

export function focusCard(index = 0) {
  const all = picks();
  const pick = all[Math.min(Math.max(index, 0), all.length - 1)];
  pick?.focus({ preventScroll: true });
  pick?.parentNode.scrollIntoView({ block: "nearest" });
}

export function moveFocus(across, down) {
  const all = picks();
  const columns = all.filter((pick) => pick.parentNode.offsetTop === all[0].parentNode.offsetTop).length;
  const index = all.indexOf(document.activeElement);
  focusCard(index < 0 ? 0 : index + across + down * columns);
}

export function isInSight(pick) {
  const [own, grid] = [$("img", pick), pick.closest(".grid")].map((node) => node.getBoundingClientRect());
  const middle = own.top + own.height / 2;
  return grid.top < middle && middle < grid.bottom;
}

export function drawPlace() {
  const { screen, view: { place, pages, study }, overview: { times } } = state;
  const [previous, count, next] = $(`#${screen} .pager`).children;
  enable(previous, place.page > 1);
  enable(next, place.page < pages);
  count.textContent = `${place.page} of ${pages.toLocaleString()}`;
  const form = $(`#${screen} .window`);
  if (!form) return;
  form.hidden = Boolean(study) || !(times || place.after || place.before);
  ["after", "before"].forEach((name, end) => {
    const field = form.elements[name];
    field.placeholder = clock(times?.[end]);
    if (field !== document.activeElement || field.defaultValue !== place[name]) field.value = place[name];
    field.defaultValue = place[name];
  });
}

for (const pager of $$(".pager")) {
  const button = (ariaLabel, sign, key, by) => {
    const node = element("button", { ariaLabel, onclick: () => move(({ page }) => ({ page: Math.max(page + by, 1) })) }, sign);
    node.dataset.key = key;
    return node;
  };
  pager.append(button("Previous page", "‹", ",", -1), element("span"), button("Next page", "›", ".", 1));
}

for (const form of $$(".window")) form.append($("#window").content.cloneNode(true));
for (const form of $$(".window, #find")) {
  form.onsubmit = (event) => {
    event.preventDefault();
    const typed = Object.fromEntries([...new FormData(form)].map(([name, text]) => [name, text.trim()]));
    move(() => typed);
  };
}
