// The server keeps every search. This page only draws what it is sent, always as text.

const QUERIES_PER_PAGE = 28;
const $ = (id) => document.getElementById(id);

let overview;
let search = null; // The open search, or null on the picker.
let queryPage = 1;
let busy = false;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

async function request(path, body) {
  const options = body instanceof Blob
    ? { method: "POST", body }
    : body && { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await fetch(`api/${path}`, options);
  const content = await response.json();
  if (!response.ok) throw new Error(typeof content.detail === "string" ? content.detail : response.statusText);
  return content;
}

// One task at a time, so that a double click cannot decide on a list that the operator has not seen.
async function perform(task) {
  if (busy) return;
  document.body.ariaBusy = busy = true;
  $("error").hidden = true;
  try {
    await task();
  } catch (error) {
    const lost = error instanceof TypeError;
    Object.assign($("error"), { hidden: false, textContent: lost ? "The server did not answer." : error.message });
  } finally {
    document.body.ariaBusy = busy = false;
  }
}

const openSearch = (path, body) => perform(async () => {
  const next = await request(path, body);
  // After a restart on a changed gallery, rows mean other crops, and cached pictures are stale.
  if (next.version !== overview.version) overview = await request("overview");
  showSearch(next);
});
const act = (event) =>
  openSearch(`searches/${search.id}/events`, { camera: search.camera, page: search.page, ...event });

function picture(path, alt = "") {
  return element("img", { src: `pictures/${path}?v=${overview.version}`, alt });
}

const viewPicture = (view) => picture(view.row === null ? `search/${search.id}` : `gallery/${view.row}`);

// Large numbers are dates; small ones are seconds into a recording.
function clock(seconds) {
  if (seconds === null) return "";
  if (seconds > 1e8 && seconds < 1e11) return new Date(seconds * 1000).toISOString().slice(0, 19).replace("T", " ");
  const whole = Math.round(Math.abs(seconds));
  const [minutes, rest] = [Math.floor(whole / 60) % 60, whole % 60].map((n) => String(n).padStart(2, "0"));
  return `${seconds < 0 ? "-" : ""}${Math.floor(whole / 3600)}:${minutes}:${rest}`;
}

function card(image, label, onPick, ...captions) {
  const onclick = (click) => click.detail < 2 && onPick();
  const lines = captions.filter(Boolean).map((text) => element("small", {}, text));
  return element("div", { className: "card" }, element("button", { className: "pick", ariaLabel: label, onclick }, image, ...lines));
}

function drawPager(node, page, pages, turn) {
  node.replaceChildren(
    element("button", { ariaLabel: "Previous page", disabled: page <= 1, onclick: () => turn(page - 1) }, "‹"),
    `${page} of ${pages}`,
    element("button", { ariaLabel: "Next page", disabled: page >= pages, onclick: () => turn(page + 1) }, "›"),
  );
}

function switchTo(name, focus = 0) {
  $("picker").hidden = name !== "picker";
  $("search").hidden = $("tools").hidden = name !== "search";
  history.replaceState(null, "", search ? `#${search.id}` : location.pathname);
  const all = cards();
  all[Math.min(focus, all.length - 1)]?.focus({ preventScroll: true });
}

function showPicker(page) {
  search = null;
  queryPage = page;
  const first = (page - 1) * QUERIES_PER_PAGE;
  const rows = Array.from({ length: Math.min(QUERIES_PER_PAGE, overview.queries - first) }, (_, i) => first + i);
  $("queries").replaceChildren(...rows.map((row) =>
    card(picture(`query/${row}`), `Query ${row + 1}`, () => openSearch("searches", { row, version: overview.version }))));
  $("recent").replaceChildren(...overview.recent.map(({ id, at }) =>
    card(picture(`search/${id}`), `Resume search ${id}`, () => openSearch(`searches/${id}`),
      `Search ${id}`, new Date(at * 1000).toLocaleDateString())));
  $("recent-section").hidden = !overview.recent.length;
  drawPager($("query-pager"), page, Math.ceil(overview.queries / QUERIES_PER_PAGE), showPicker);
  switchTo("picker");
}

function showSearch(next) {
  const sameList = search?.id === next.id && search.camera === next.camera && search.page === next.page;
  const focus = sameList ? Math.max(cards().indexOf(document.activeElement), 0) : 0;
  search = next;
  $("method-field").hidden = !search.method;
  $("method").value = search.method;
  $("undo").disabled = !search.can_undo;
  drawViews();
  drawCameras();
  drawHits();
  drawTimeline();
  switchTo("search", focus);
}

const cameraName = (name) => /^\d+$/.test(name) ? `Camera ${name}` : name;
const caption = (view) => [cameraName(view.camera) || (search.erased ? "Erased" : "Uploaded"), element("small", {}, clock(view.time))];

function drawViews() {
  const [query, ...confirmed] = search.views.map((view) =>
    element("figure", {}, viewPicture(view), element("figcaption", {}, ...caption(view))));
  $("query").replaceChildren(query);
  $("views").replaceChildren(...confirmed);
  $("no-views").hidden = confirmed.length > 0;
}

function drawCameras() {
  const status = new Map(Object.entries(search.status));
  const words = { seen: "✓ seen here", absent: "not here" };
  $("cameras").replaceChildren(...overview.cameras.map(({ name, crops }) => element(
    "button",
    {
      className: status.get(name) ?? "",
      ariaCurrent: name === search.camera,
      onclick: () => act({ kind: "look", camera: name, page: 1 }),
    },
    cameraName(name),
    element("small", {}, words[status.get(name)] ?? `${crops.toLocaleString()} crops`),
  )));
  const done = overview.cameras.every(({ name }) => status.has(name));
  $("verdict").className = search.no_match && !done ? "doubt" : "";
  $("verdict").textContent = done ? "Every camera is settled."
    : search.no_match ? "No sure match: a stranger could come this near. Best first."
    : search.hits[0]?.match ? "Best first. A green edge marks a likely match." : "Best first.";
}

function drawHits() {
  $("hits").replaceChildren(...search.hits.map((hit) => {
    const decide = (kind) => () => act({ kind, id: hit.id, rank: hit.rank });
    const node = card(picture(`gallery/${hit.row}`), `Confirm rank ${hit.rank}`, decide("confirm"),
      hit.distance?.toFixed(3), clock(hit.time));
    node.title = [hit.person, hit.path].filter(Boolean).join("\n");
    node.classList.toggle("match", Boolean(hit.match));
    const reject = { className: "reject", ariaLabel: `Reject rank ${hit.rank}`, tabIndex: -1, onclick: decide("reject") };
    node.append(element("b", {}, String(hit.rank)), element("button", reject, "✕"));
    return node;
  }));
  drawPager($("hit-pager"), search.page, search.pages, (page) => act({ kind: "look", page }));
}

function drawTimeline() {
  const views = search.views.toSorted((a, b) => (a.time ?? -Infinity) - (b.time ?? -Infinity) || 0);
  $("timeline").replaceChildren(...views.map((view, index) => {
    const timed = index && views[index - 1].time !== null;
    const gap = element("small", { className: "gap" }, timed && `+${clock(view.time - views[index - 1].time)}`);
    return element("li", {}, index && gap, viewPicture(view), element("div", {}, ...caption(view)));
  }));
}

const cards = () => [...document.querySelectorAll("main:not([hidden]) .pick")];

function move(across, down) {
  const all = cards();
  const columns = all.filter((node) => node.parentNode.offsetTop === all[0].parentNode.offsetTop).length;
  const index = all.indexOf(document.activeElement);
  all[index < 0 ? 0 : Math.min(Math.max(index + across + down * columns, 0), all.length - 1)]?.focus();
}

function turnCamera(by) {
  const tabs = [...$("cameras").children];
  tabs.at((tabs.findIndex((tab) => tab.ariaCurrent === "true") + by) % tabs.length).click();
}

const turnPage = (button) => document.querySelectorAll("main:not([hidden]) .pager button")[button].click();

const KEYS = {
  arrowleft: () => move(-1, 0),
  arrowright: () => move(1, 0),
  arrowup: () => move(0, -1),
  arrowdown: () => move(0, 1),
  ",": () => turnPage(0),
  ".": () => turnPage(1),
  o: () => $("upload").click(),
};
const SEARCH_KEYS = {
  "[": () => turnCamera(-1),
  "]": () => turnCamera(1),
  x: () => document.activeElement.closest(".card")?.querySelector(".reject").click(),
  n: () => $("absent").click(),
  u: () => $("undo").click(),
  e: () => $("export").click(),
  q: () => $("new").click(),
  m: () => $("method").focus(),
};

document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.repeat) event.preventDefault(); // A held key confirms once.
  if (event.ctrlKey || event.metaKey || event.altKey || event.target === $("method")) return;
  const handler = KEYS[event.key.toLowerCase()] ?? (search && SEARCH_KEYS[event.key.toLowerCase()]);
  if (handler) {
    event.preventDefault();
    handler();
  }
});

async function newSearch() {
  overview = await request("overview");
  showPicker(queryPage);
}

$("new").onclick = () => perform(newSearch);
$("undo").onclick = () => act({ kind: "undo", page: 1 });
$("absent").onclick = () => act({ kind: "absent" });
$("export").onclick = () => element("a", { href: `api/searches/${search.id}/export`, download: "" }).click();
$("method").onchange = () => act({ kind: "method", method: $("method").value, page: 1 });
$("upload").onclick = () => $("file").click();
$("file").onchange = async () => {
  if ($("file").files.length) await openSearch("uploads", $("file").files[0]);
  $("file").value = "";
};

perform(async () => {
  const resumed = location.hash.slice(1);
  await newSearch();
  $("study").hidden = !overview.study;
  $("method").replaceChildren(...overview.methods.map((name) =>
    element("option", { value: name }, name === "single" ? "none" : name)));
  if (/^\d+$/.test(resumed)) showSearch(await request(`searches/${resumed}`));
});
