// The viewer's state, its talk with the server, and the slide that is open.

const USUAL_LAYERS = ["Tissue", "Lost patches"];
const USUAL_OPACITY = 0.55;
const HEARTBEAT_MILLISECONDS = 2000;
const STOPPED = "The viewer cannot be reached. If it has stopped, run wsi-features view again.";
const NO_FEATURES = "Its features cannot be found. They have not been made yet, or their storage is out of reach.";
const slides = data.slides;
const numbers = new Map(slides.map((slide, number) => [slide.id, number]));
const token = new URLSearchParams(location.search).get("token");
const state = {
  slide: null,
  about: null,
  layers: new Map(),
  opacities: new Map(),
  patch: null,
  jumped: null, // the similar patch that she went to
  isWhole: true,
  wanted: undefined, // the view that the slide was opened with
  visit: 0,
  search: 0,
  lacksTiles: false,
};
const viewer = OpenSeadragon({
  id: "slide",
  drawer: "canvas",
  showNavigationControl: false,
  maxZoomPixelRatio: 4,
  animationTime: 0.3,
  imageLoaderLimit: 5,
  timeout: 600000,
  immediateRender: true,
  maxImageCacheCount: 150,
  gestureSettingsMouse: { clickToZoom: false },
  gestureSettingsTouch: { clickToZoom: false },
});

function address(route, id, values) {
  const path = id === undefined ? route : `${route}/${numbers.get(id)}`;
  return `${path}?${new URLSearchParams({ token, of: byId("subject").value, ...values })}`;
}

async function ask(...request) {
  const response = await fetch(address(...request)).catch(() => null);
  if (!response) throw Error(STOPPED);
  if (!response.ok) throw Error(await response.text());
  return response.json();
}

// Say when the server is gone. Once it answers, load again what failed, since OpenSeadragon never retries a tile.
async function watchServer() {
  const isAlive = await ask("alive").then(
    () => true,
    () => false,
  );
  byId("offline").textContent = isAlive ? "" : `${STOPPED} Until then, parts of the slide may look blurred.`;
  if (isAlive && state.lacksTiles) open(state.slide, viewToKeep());
  else if (isAlive && state.about) await retryStorage();
  setTimeout(watchServer, HEARTBEAT_MILLISECONDS);
}

// Show a slide anew once what could not be read has come back.
async function retryStorage() {
  const { about, slide, visit } = state;
  if (["done", "empty"].includes(about.state) && !about.missing && !about.unreadable_models.length) return;
  const now = await aboutSlide(slide);
  if (visit === state.visit && JSON.stringify(now) !== JSON.stringify(about)) open(slide, viewToKeep());
}

function aboutSlide(slide) {
  return ask("slide", slide.id).catch(error => ({
    state: "unreachable",
    reason: error.message,
    layers: [],
    why_absent: { "": "It cannot be loaded now." },
  }));
}

// OpenSeadragon counts in widths of the slide, and we count in its level-0 pixels.
const width = () => state.about.extent[0];
const isShown = () => Boolean(state.about?.extent && viewer.world.getItemCount());
const centre = () => viewer.viewport.getCenter().times(width());

const currentView = () => [centre().x, centre().y, viewer.viewport.getBounds().width * width()];

const viewToKeep = () => (isShown() && !state.isWhole ? currentView() : state.wanted);

function showWhole() {
  Object.assign(state, { isWhole: true, wanted: undefined });
  viewer.viewport.goHome(true);
  remember();
}

function remember() {
  if (!state.about) return;
  let view = null;
  if (isShown()) view = state.isWhole ? "whole" : currentView().map(Math.round).join();
  const patch = state.patch && JSON.stringify([state.patch.slide_id, state.patch.x, state.patch.y]);
  const values = {
    slide: state.slide.id,
    of: byId("subject").value,
    view,
    layers: JSON.stringify([...state.opacities]),
    patch,
    jumped: state.jumped && JSON.stringify(state.jumped),
    search: byId("search").value,
    others: byId("others").checked,
    order: Number(byId("order").value) || null,
  };
  // Each slide gets an entry in the history, so that Back goes to the one before.
  const before = readAddress().slide;
  writeAddress(values, { isNewEntry: before !== undefined && before !== state.slide.id });
}

function lookAt([x, y, across]) {
  state.isWhole = false;
  viewer.viewport.zoomTo(width() / across, null, true).panTo(new OpenSeadragon.Point(x, y).divide(width()), true);
}

function source(slide, about) {
  const [width, height] = about.extent;
  const maxLevel = Math.max(0, Math.ceil(Math.log2(Math.max(width, height) / data.tile)));
  if (!about.missing)
    return {
      width,
      height,
      tileSize: data.tile,
      minLevel: 0,
      maxLevel,
      getTileUrl: (level, x, y) => address("tile", slide.id, { z: maxLevel - level, x, y }),
    };
  const blank = element("canvas", { width: 1000, height: Math.ceil((1000 * height) / width) });
  return { type: "image", url: about.overlay ?? blank.toDataURL(), buildPyramid: false };
}

function showAbout(about) {
  const lines = [];
  const sample = about.sample_of ? `, from a sample of the slide's ${shown(about.sample_of)}` : "";
  if (about.state === "done") lines.push(["done", `${shown(about.patches)} patches${sample}`]);
  else if (about.state === "unreachable") lines.push(["failed", `This slide cannot be loaded now. ${about.reason}`]);
  else if (about.state === "pending" && !about.reason) lines.push(["pending", NO_FEATURES]);
  else lines.push([about.state, [about.state, about.reason].filter(Boolean).join(": ")]);
  for (const name of about.unreadable_models ?? [])
    lines.push(["flagged", `The predictions of ${name} cannot be read.`]);
  if (about.remedy) lines.push(["remedy", `Remedy: ${about.remedy}`]);
  if (about.missing)
    lines.push(["flagged", `The slide itself cannot be shown. ${about.missing} If it has moved, give view --slides.`]);
  for (const { title, words, is_wrong, is_outdated } of about.predictions ?? []) {
    if (is_outdated) lines.push(["flagged", `The slide was redone after ${title} made its prediction.`]);
    else lines.push([is_wrong ? "prediction failed" : "prediction", `${title} predicts ${words}`]);
  }
  byId("about").replaceChildren(...lines.map(([className, text]) => element("p", { className }, text)));
}

function clearSlide(slide, name, className, words) {
  Object.assign(state, { slide, about: null, layers: new Map(), lacksTiles: false, visit: state.visit + 1 });
  viewer.close();
  document.title = `${name} · wsi-features`;
  byId("name").textContent = name;
  byId("about").replaceChildren(element("p", { className }, words));
  byId("labels").replaceChildren(
    ...definitions(Object.entries(slide?.columns ?? {}).map(([title, cell]) => [title, readable(cell)])),
  );
  byId("layers").replaceChildren();
  showList();
  draw();
}

// `view` is a centre and a width in level-0 pixels, or a function that gives them once the slide is known.
async function open(slide, view) {
  if (!slide) return;
  clearSlide(slide, slide.id, "quiet", "Loading…");
  const visit = state.visit;
  const about = await aboutSlide(slide);
  if (visit !== state.visit) return;
  Object.assign(state, { about, wanted: view });
  showAbout(about);
  showLayers();
  byId("likeness").hidden = !about.has_features;
  if (!about.extent) return remember();
  viewer.maxZoomPixelRatio = about.missing ? 100 : 4;
  const wanted = typeof view === "function" ? view(about) : view;
  viewer.addTiledImage({
    tileSource: source(slide, about),
    success({ item }) {
      if (visit !== state.visit) return viewer.world.removeItem(item);
      if (wanted?.length === 3 && wanted.every(Number.isFinite) && wanted[2] > 0) lookAt(wanted);
      else showWhole();
      draw();
      remember();
    },
  });
}

function parsed(text, otherwise) {
  try {
    return JSON.parse(text);
  } catch {
    return otherwise;
  }
}

function restore() {
  const saved = readAddress();
  const slide = slides[saved.slide === undefined ? 0 : numbers.get(saved.slide)];
  byId("subject").value = data.subjects.includes(saved.of) ? saved.of : data.subjects[0];
  byId("search").value = saved.search ?? "";
  byId("others").checked = Boolean(saved.others);
  byId("order").value = orders[saved.order] ? saved.order : 0;
  state.opacities = new Map(
    parsed(
      saved.layers,
      USUAL_LAYERS.map(name => [name, USUAL_OPACITY]),
    ),
  );
  loadStates();
  if (!slide) {
    clearSlide(null, saved.slide, "failed", "This cohort has no such slide. Choose one from the list.");
  } else if (saved.at) {
    const [x, y] = saved.at.split(",").map(Number);
    open(slide, ({ side }) => around({ x, y, side }));
    findSimilar(slide.id, x, y);
  } else {
    open(slide, saved.view?.split(",").map(Number));
    if (saved.patch) findSimilar(...parsed(saved.patch, []), parsed(saved.jumped, null));
  }
}
