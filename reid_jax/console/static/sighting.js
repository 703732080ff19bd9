// A card, opened: the other crops of its track, and the frame around each.

import { card, cropPicture } from "./cards.js";
import { $, $$, cameraName, clock, plural } from "./dom.js";
import { searchFor } from "./picker.js";
import { request } from "./requests.js";
import { decision } from "./search.js";
import { closeSighting, state } from "./state.js";

const dialog = $("#sighting");
let shown = null;
let framed = null;

export async function drawSighting() {
  const { open, screen, view } = state;
  if (!open) {
    shown = null;
    return dialog.close();
  }
  const hit = view.hits?.find(({ id }) => id === open);
  $("#sighting-pick").hidden = !(hit || screen === "picker");
  $("#sighting-reject").hidden = !hit;
  Object.assign($("#sighting-pick"), hit
    ? { textContent: "Confirm", onclick: decision("confirm", hit) }
    : { textContent: "Search for this person", onclick: () => searchFor(open) });
  $("#sighting-reject").onclick = hit && decision("reject", hit);
  if (open === shown) return;
  shown = open;
  framed = null;
  for (const part of $$("#sighting-title, #sighting-facts, #others")) part.replaceChildren();
  $("#frame").hidden = true;
  dialog.showModal();
  try {
    const sighting = await request(`crops/${encodeURIComponent(open)}?blind=${Boolean(view.study)}`);
    if (open === shown) fill(sighting);
  } catch (error) {
    $("#sighting-facts").textContent = error.message;
  }
}

function fill({ id, camera, first, last, crops, track, person, path, others }) {
  $("#sighting-title").textContent = cameraName(camera);
  const span = last > first ? `${clock(first)} to ${clock(last)}` : clock(first);
  const facts = [span, plural(crops, "crop"), track && `track ${track}`, person && `person ${person}`, path];
  $("#sighting-facts").textContent = facts.filter(Boolean).join(" · ");
  $("#others").replaceChildren(...others.map((crop) => card({
    id: crop.id,
    picture: cropPicture(crop.id),
    label: `The crop at ${clock(crop.time)}`,
    captions: [clock(crop.time).split(" ").at(-1)],
    pick: () => showFrame(crop),
  })));
  showFrame(others.find((crop) => crop.id === id));
}

async function showFrame({ id, time, frame }) {
  if (!frame) return;
  framed = id;
  for (const node of $$("#others .card")) node.classList.toggle("match", node.dataset.id === id);
  const [image, caption] = $("#frame").children;
  image.hidden ||= $("#frame").hidden;
  $("#frame").hidden = false;
  caption.textContent = "Reading the video…";
  const picture = await request(`crops/${encodeURIComponent(id)}/frame`).catch((error) => error);
  if (id !== framed) return;
  URL.revokeObjectURL(image.src);
  image.hidden = picture instanceof Error;
  if (!image.hidden) image.src = URL.createObjectURL(picture);
  caption.textContent = image.hidden ? picture.message : `Frame ${frame.toLocaleString()}, at ${clock(time)}`;
}

dialog.onclose = () => {
  if (shown && !dialog.open) closeSighting(); // By the operator, and not by a new state.
};
