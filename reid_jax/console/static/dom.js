// Small parts of the page. Whatever the server sends is drawn as text.

export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

// A long name loses its middle, since cameras often differ only at the end.
export function elided(tag, text) {
  const letters = [...text];
  const parts = [letters.slice(0, -3), letters.slice(-3)].map((part) => element("span", {}, part.join("")));
  return element(tag, { className: "elided", title: text }, ...parts);
}

// The same for text that may wrap.
export function shortened(text, most) {
  const letters = [...text];
  return letters.length > most ? [...letters.slice(0, most - 4), "…", ...letters.slice(-3)].join("") : text;
}

// Unlike `disabled`, this leaves the focus on a button, so that the next Enter goes nowhere else.
export const enable = (button, isEnabled) => (button.ariaDisabled = !isEnabled);

export const plural = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
export const cameraName = (name) => (/^\d+$/.test(name) ? `Camera ${name}` : name || "Unknown camera");
export const cameraOptions = (names, none) =>
  [new Option(none, ""), ...names.filter(Boolean).map((name) => new Option(cameraName(name), name))];

// Large numbers are dates; small ones are seconds into a recording. The server reads both back.
export function clock(seconds) {
  if (seconds === null || seconds === undefined) return "";
  if (seconds > 1e8 && seconds < 1e11) return new Date(seconds * 1000).toISOString().slice(0, 19).replace("T", " ");
  const whole = Math.floor(Math.abs(seconds));
  const [minutes, rest] = [Math.floor(whole / 60) % 60, whole % 60].map((n) => String(n).padStart(2, "0"));
  return `${seconds < 0 ? "-" : ""}${Math.floor(whole / 3600)}:${minutes}:${rest}`;
}

export function duration(seconds) {
  const units = [[86400 * 2, 86400, "days"], [3600 * 2, 3600, "h"], [120, 60, "min"], [0, 1, "s"]];
  const [, size, unit] = units.find(([least]) => Math.abs(seconds) >= least);
  return `${Math.round(seconds / size)} ${unit}`;
}

// Show a message until the operator's next step. As a popover, it lies above any open dialog.
export function notify(text, kind = "error") {
  const notice = $("#notice");
  notice.hidePopover();
  Object.assign(notice, { textContent: text, className: kind });
  if (text) notice.showPopover();
}

// Ask in a dialog, and call `then` on a yes. `field` is an input or a select, if one is needed.
export function ask({ title, text = "", field, yes }, then) {
  const dialog = $("#question");
  $("h2", dialog).textContent = title;
  $("p", dialog).textContent = text;
  $("#answer").replaceChildren(...(field ? [Object.assign(field, { ariaLabel: title })] : []));
  $(".primary", dialog).textContent = yes;
  $("form", dialog).onsubmit = () => then(field?.value);
  // A list box keeps both keys to itself.
  $("#answer").onkeydown = (event) => {
    const button = { Enter: ".primary", Escape: ".close" }[event.key];
    if (!button || event.isComposing || event.repeat) return;
    event.preventDefault();
    event.stopPropagation();
    $(button, dialog).click();
  };
  dialog.showModal();
  field?.select?.();
}
