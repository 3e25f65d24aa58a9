// The viewer's buttons and keys.

const ZOOM_KEYS = { "+": 1.25, "=": 1.25, "-": 0.8, "−": 0.8, _: 0.8 };

function zoomBy(factor) {
  state.isWhole = false;
  viewer.viewport.zoomBy(factor).applyConstraints();
}

function choosePatch({ x, y }) {
  if (isShown() && state.about.has_features) findSimilar(state.slide.id, x, y);
}

function onSlideKey(event) {
  const { key, ctrlKey, metaKey } = event.originalEvent;
  // OpenSeadragon goes by a key's place on a US keyboard, and would rotate or flip the slide under the layers.
  event.preventDefaultAction = !key.startsWith("Arrow");
  if (key.startsWith("Arrow")) state.isWhole = false;
  if (own(ZOOM_KEYS, key) && !ctrlKey && !metaKey) zoomBy(ZOOM_KEYS[key]);
  if (key === "Enter" && isShown()) choosePatch(centre());
}

function start() {
  const clicks = {
    before: () => step(-1),
    after: () => step(1),
    "zoom-in": () => zoomBy(2),
    "zoom-out": () => zoomBy(0.5),
    whole: showWhole,
  };
  for (const [id, onclick] of Object.entries(clicks)) byId(id).onclick = onclick;
  byId("subject").append(...data.subjects.map(name => element("option", { value: name }, name)));
  byId("order").append(...orders.map(({ title }, value) => element("option", { value }, title)));
  byId("subject").onchange = () => {
    open(state.slide, viewToKeep());
    loadStates();
    searchAgain();
  };
  byId("others").onchange = searchAgain;
  byId("search").oninput = () => {
    arrange();
    remember();
  };
  byId("order").onchange = () => {
    arrange();
    open(matches[0]);
  };
  byId("search").onkeydown = event => {
    if (event.key === "Enter") open(matches[0]);
  };
  byId("list").onkeydown = event => {
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (by) {
      event.preventDefault();
      step(by);
    }
  };
  viewer.canvas.ariaLabel = "The slide";
  for (const name of ["update-viewport", "after-resize"]) viewer.addHandler(name, draw);
  for (const name of ["canvas-drag", "canvas-scroll", "canvas-pinch", "canvas-double-click"])
    viewer.addHandler(name, () => (state.isWhole = false));
  // OpenSeadragon keeps the width when its frame changes, which would crop the slide.
  viewer.addHandler("after-resize", () => requestAnimationFrame(() => state.isWhole && isShown() && showWhole()));
  viewer.addHandler("animation-finish", remember);
  viewer.addHandler("canvas-key", onSlideKey);
  viewer.addHandler("tile-load-failed", ({ tiledImage }) => {
    state.lacksTiles ||= tiledImage === viewer.world.getItemAt(0);
  });
  viewer.addHandler("canvas-click", ({ quick, position }) => {
    if (quick && isShown()) choosePatch(viewer.viewport.pointFromPixel(position).times(width()));
  });
  // Not hashchange, which comes later: a search that ended in between would write the old slide back.
  onpopstate = restore;
  restore();
  setTimeout(watchServer, HEARTBEAT_MILLISECONDS);
}
