// The address names a screen and a place in it: `#12?camera=yard&page=2`, `#searches`, `#?camera=yard`.

const DEFAULTS = { camera: null, everywhere: false, page: 1, after: "", before: "", text: "" };

export function queryOf(place) {
  const set = Object.entries(place).filter(([name, value]) => value !== (DEFAULTS[name] ?? null));
  return set.length ? `?${new URLSearchParams(set)}` : "";
}

export function addressOf({ screen, id, place = {}, open = null }) {
  return `#${{ picker: "", searches: "searches", search: id }[screen]}${queryOf({ ...place, open })}`;
}

export function routeOf(hash) {
  const [, name, query] = hash.match(/^#?([^?]*)\??(.*)$/);
  const { open, ...place } = Object.fromEntries(new URLSearchParams(query));
  const screen = /^\d+$/.test(name) ? "search" : name === "searches" ? name : "picker";
  return { screen, id: screen === "search" ? Number(name) : undefined, place, open };
}
