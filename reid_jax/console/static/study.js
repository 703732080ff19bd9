// In a study, tell the server when the participant is at work, and when not.

import { $ } from "./dom.js";
import { isMine } from "./search.js";
import { move, pause, report, state } from "./state.js";

const HEARTBEAT = 5000; // Milliseconds.
const IDLE = 60_000; // As the server's IDLE_SECONDS.

const dialog = $("#paused");
const isAtWork = () => state.view?.study && isMine() && !state.view.paused;
let reportedAt = 0;
let idleTimer;

function noteActivity() {
  clearTimeout(idleTimer);
  if (!isAtWork()) return;
  idleTimer = setTimeout(() => isAtWork() && pause(), IDLE);
  if (Date.now() - reportedAt < HEARTBEAT) return;
  reportedAt = Date.now();
  report("active", undefined, { pauses: [] }).catch(() => {});
}

// The list is hidden meanwhile, so that nobody can look without the clock running.
export function drawPause() {
  if (state.view.paused && isMine()) dialog.showModal();
  else dialog.close();
  reportedAt = Date.now(); // The server has just heard from the page.
  noteActivity();
}

dialog.onclose = () => state.view.paused && move(({ page }) => ({ page }));
for (const input of ["keydown", "pointermove", "pointerdown", "wheel"]) addEventListener(input, noteActivity, { passive: true });
document.addEventListener("visibilitychange", () => document.hidden && isAtWork() && pause());
addEventListener("pagehide", () => isAtWork() && report("pause", undefined, { keepalive: true, pauses: [] }));
