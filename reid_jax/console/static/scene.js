// Starting from a photo. The browser shrinks it for the detector and crops it, so any size will do.

import { $, cameraOptions, clock, element, notify } from "./dom.js";
import { formOf, request, signed } from "./requests.js";
import { start, state } from "./state.js";

const SHOWN_SIDE = 2048; // The most pixels that are shown, and that the detector gets.
const CROP_SIDE = 1024;
const DRAG = 8; // Pixels. A shorter movement is a click.
const NUDGE = 0.02;
const HOW = "Drag over the person to draw a box. With the keyboard, arrows move the box and Shift with arrows sizes it.";

const dialog = $("#scene");
const stage = $("#stage");
let photo = null; // Its file and its pixels.
let drawn = null; // A box is left, top, width and height, as shares of the photo.

export async function openScene(file) {
  const mine = (photo = { file });
  try {
    mine.pixels = await createImageBitmap(file)
      .catch(async () => createImageBitmap(await request("scenes/picture", { body: formOf({ image: file }) })));
    if (photo !== mine) return;
    const canvas = cut([0, 0, 1, 1], SHOWN_SIDE, $("canvas", stage));
    open();
    const image = new File([await blobOf(canvas, "image/jpeg")], file.name);
    const found = await request("scenes/people", { body: formOf({ image }) });
    if (photo === mine) offer(found, canvas);
  } catch (error) {
    notify(error.message);
    $("#scene-hint").textContent = HOW;
  }
}

function open() {
  const { cameras, times } = state.overview;
  const { camera, time } = $("form", dialog).elements;
  camera.replaceChildren(...cameraOptions(cameras.map(({ name }) => name), "an unknown camera"));
  Object.assign(time, { value: "", title: times ? `Like ${clock(times[0])}` : "" });
  stage.style.setProperty("--shape", photo.pixels.width / photo.pixels.height);
  $("#people").replaceChildren();
  $("#scene-hint").textContent = "Looking for people…";
  draw(null);
  notify("");
  dialog.showModal();
  $(".close", dialog).focus();
}

function offer({ is_crop: isCrop, people, problem }, { width, height }) {
  $("#people").replaceChildren(...people.map(([left, top, wide, tall], index) => {
    const box = [left / width, top / height, wide / width, tall / height];
    const label = `Person ${index + 1}`;
    const button = element("button", { type: "button", ariaLabel: label, onclick: () => search(box) }, element("b", {}, String(index + 1)));
    button.style.zIndex = Math.round(1000 * (1 - box[2] * box[3])); // Or a large box would hide a small one.
    return place(button, box);
  }));
  draw(drawn);
  const finding = isCrop ? "This looks like a crop already."
    : people.length ? "Choose the person. Not marked?"
    : problem ? `People cannot be marked. ${problem}` : "Nobody was found.";
  $("#scene-hint").textContent = `${finding} ${HOW}`;
  if (document.activeElement === $(".close", dialog)) (isCrop ? $("#scene-search") : $("#people button"))?.focus();
}

function place(node, box) {
  ["left", "top", "width", "height"].forEach((side, index) => (node.style[side] = `${100 * box[index]}%`));
  return node;
}

function draw(box) {
  drawn = box;
  $("#drawn").hidden = !box;
  $("#scene-search").textContent = box ? "Search for the box" : "Search for the whole picture";
  $("#scene-search").classList.toggle("primary", Boolean(box) || !$("#people").children.length);
  if (box) place($("#drawn"), box);
}

function cut(box, longestSide, canvas = element("canvas")) {
  const { pixels } = photo;
  const [left, top, width, height] = box.map((share, index) => Math.round(share * (index % 2 ? pixels.height : pixels.width)));
  const scale = Math.min(1, longestSide / Math.max(width, height));
  [canvas.width, canvas.height] = [width, height].map((side) => Math.max(1, Math.round(side * scale)));
  const pen = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
  pen.drawImage(pixels, left, top, width, height, 0, 0, canvas.width, canvas.height);
  return canvas;
}

const blobOf = (canvas, type) => new Promise((resolve) => canvas.toBlob(resolve, type, 0.92));

async function search(box) {
  const { file, pixels } = photo;
  const before = state.view.id;
  // A crop goes as it is: then erasing the same file from the gallery erases it here too.
  const isSmall = !box && Math.max(pixels.width, pixels.height) <= SHOWN_SIDE;
  await start("uploads", async () => {
    const image = isSmall ? file : new File([await blobOf(cut(box ?? [0, 0, 1, 1], CROP_SIDE), "image/png")], file.name);
    return formOf(signed({ image, ...Object.fromEntries(new FormData($("form", dialog))) }));
  });
  if (state.view.id !== before) dialog.close();
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

stage.onpointerdown = (down) => {
  const { left, top, width, height } = stage.getBoundingClientRect();
  const shares = ({ clientX, clientY }) => [clamp((clientX - left) / width, 0, 1), clamp((clientY - top) / height, 0, 1)];
  stage.onpointermove = (moved) => {
    if (!moved.buttons) return (stage.onpointermove = null);
    if (Math.min(Math.abs(moved.clientX - down.clientX), Math.abs(moved.clientY - down.clientY)) < DRAG) return;
    stage.setPointerCapture(down.pointerId); // The person underneath then gets no click.
    const [[x0, y0], [x1, y1]] = [down, moved].map(shares);
    draw([Math.min(x0, x1), Math.min(y0, y1), Math.abs(x1 - x0), Math.abs(y1 - y0)]);
    $("#scene-search").focus();
  };
};

dialog.onkeydown = (event) => {
  const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
  if (!step || event.target.matches("input, select")) return;
  event.preventDefault();
  const box = [...(drawn ?? [0.4, 0.2, 0.2, 0.6])];
  step.forEach((by, axis) => {
    const [moved, other] = event.shiftKey ? [axis + 2, axis] : [axis, axis + 2];
    box[moved] = clamp(box[moved] + by * NUDGE, event.shiftKey ? NUDGE : 0, 1 - box[other]);
  });
  draw(box);
  $("#scene-search").focus();
};

$("form", dialog).onsubmit = (event) => {
  event.preventDefault();
  // Enter in the time field must not search for a whole scene.
  if (drawn || !$("#people").children.length || document.activeElement === $("#scene-search")) search(drawn);
};
dialog.onclose = () => !dialog.open && photo?.pixels?.close();
