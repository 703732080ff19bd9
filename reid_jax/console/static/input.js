// Keys, and the rule that one press makes at most one decision, on a crop that is in sight.

import { focusCard, isInSight, moveFocus } from "./cards.js";
import { $, $$ } from "./dom.js";
import { toggleAllCameras, turnCamera } from "./search.js";
import { isBusy, state } from "./state.js";

const DOUBLE_TAP = 400; // Milliseconds.
const FINGER = 24; // Pixels.

const pressOnCard = (button) => () => {
  const card = document.activeElement.closest(".card");
  if (card) $(button, card)?.click();
};
const REPEATING = {
  arrowleft: () => moveFocus(-1, 0),
  arrowright: () => moveFocus(1, 0),
  arrowup: () => moveFocus(0, -1),
  arrowdown: () => moveFocus(0, 1),
};
const ONCE = { x: pressOnCard(".drop"), v: pressOnCard(".more") };
const IN_A_SEARCH = { "[": () => turnCamera(-1), "]": () => turnCamera(1), a: toggleAllCameras };

// A control names its key in `data-key`.
function controlOf(key) {
  const control = $$("[data-key]").find((node) => node.dataset.key === key && !node.closest("[hidden]"));
  return control && (() => (control.matches("button") ? control.click() : control.focus()));
}

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  const isTyping = event.target.matches("input, select");
  if (event.repeat && (key === "enter" || (key === " " && !isTyping))) return event.preventDefault();
  // Some keyboards need AltGr or Option for a bracket.
  const hasModifier = (event.ctrlKey || event.metaKey || event.altKey) && !("[]".includes(key) && event.altKey);
  if (hasModifier || !state.screen || $("dialog[open]")) return;
  if (key === "escape") return event.target.closest(".card") || focusCard();
  if (isTyping) return;
  if (["enter", " ", "x"].includes(key) && event.target.matches(".pick") && !isInSight(event.target)) {
    event.preventDefault();
    return event.target.parentNode.scrollIntoView({ block: "nearest" });
  }
  const handler = REPEATING[key] ?? ONCE[key] ?? (state.screen === "search" ? IN_A_SEARCH[key] : null) ?? controlOf(key);
  if (!handler) return;
  event.preventDefault();
  const mayRepeat = key in REPEATING || ("[],.".includes(key) && !isBusy());
  if (!event.repeat || mayRepeat) handler();
});

let lastClick = { at: -Infinity };

// Not every browser counts taps in `detail`. It is 0 for a key.
function isSecondClick({ detail, x, y }) {
  if (!detail) return false;
  const before = lastClick;
  lastClick = { at: performance.now(), x, y };
  return detail > 1 || (lastClick.at - before.at < DOUBLE_TAP && Math.hypot(x - before.x, y - before.y) < FINGER);
}

// The second click of two would land on whatever has taken the place of the first one's target.
document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  const isSecond = isSecondClick(event);
  if (button && (button.ariaDisabled === "true" || (isSecond && !button.closest(".pager")))) {
    event.preventDefault();
    event.stopPropagation();
  }
}, { capture: true });
