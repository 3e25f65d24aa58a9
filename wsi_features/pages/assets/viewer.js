const LISTED = 200, SEPARATE_PIXELS = 14, slides = data.slides, numbers = new Map(slides.map((slide, number) => [slide.id, number]));
const token = new URLSearchParams(location.search).get("token");
const state = {slide: null, about: null, layers: new Map(), opacities: new Map(), patch: null, visit: 0, search: 0};
let matches = slides;
const viewer = OpenSeadragon({
  id: "slide", drawer: "canvas", showNavigationControl: false, maxZoomPixelRatio: 4, animationTime: 0.3, imageLoaderLimit: 5, timeout: 600000,
  immediateRender: true, maxImageCacheCount: 150, gestureSettingsMouse: {clickToZoom: false}, gestureSettingsTouch: {clickToZoom: false},
});

const address = (route, id, values) => `${route}/${numbers.get(id)}?${new URLSearchParams({token, of: byId("subject").value, ...values})}`;
async function ask(...request) {
  const response = await fetch(address(...request)).catch(() => { throw Error("The viewer has stopped. Run wsi-features view again."); });
  if (!response.ok) throw Error(await response.text());
  return response.json();
}

// OpenSeadragon counts in widths of the slide, and we count in its level-0 pixels.
const width = () => state.about.extent[0];
const isShown = () => Boolean(state.about?.extent && viewer.world.getItemCount());
const centre = () => viewer.viewport.getCenter().times(width());

function remember() {
  if (!state.about) return;
  const view = isShown() ? [centre().x, centre().y, viewer.viewport.getBounds().width * width()].map(Math.round).join() : null;
  const patch = state.patch && JSON.stringify([state.patch.slide_id, state.patch.x, state.patch.y]);
  writeAddress({slide: state.slide.id, of: byId("subject").value, view, layers: JSON.stringify([...state.opacities]), patch, others: byId("others").checked});
}

function lookAt([x, y, across]) {
  viewer.viewport.zoomTo(width() / across, null, true).panTo(new OpenSeadragon.Point(x, y).divide(width()), true);
}

function source(slide, about) {
  const [width, height] = about.extent, maxLevel = Math.max(0, Math.ceil(Math.log2(Math.max(width, height) / data.tile)));
  if (!about.missing) return {width, height, tileSize: data.tile, minLevel: 0, maxLevel, getTileUrl: (level, x, y) => address("tile", slide.id, {z: maxLevel - level, x, y})};
  const blank = element("canvas", {width: 1000, height: Math.ceil(1000 * height / width)});
  return {type: "image", url: about.overlay ?? blank.toDataURL(), buildPyramid: false};
}

async function open(slide, view) {
  if (!slide) return;
  const visit = ++state.visit;
  Object.assign(state, {slide, about: null, layers: new Map()});
  viewer.close();
  byId("name").textContent = slide.id;
  document.title = `${slide.id} · wsi-features`;
  byId("labels").replaceChildren(...Object.entries(slide.columns).flatMap(([title, value]) => [element("dt", {}, title), element("dd", {}, value)]));
  byId("layers").replaceChildren();
  showList(); draw();
  const about = await ask("slide", slide.id).catch(error => ({state: "failed", reason: error.message, layers: []}));
  if (visit !== state.visit) return;
  state.about = about;
  byId("about").replaceChildren(
    element("p", {className: about.state}, about.state === "done" ? `${shown(about.patches)} patches` : `${about.state}: ${about.reason}`),
    element("p", {className: "remedy"}, about.remedy ? `Remedy: ${about.remedy}` : ""),
    element("p", {className: "flagged"}, about.missing ? `The slide itself cannot be shown. ${about.missing} If it has moved, give view --slides.` : ""));
  byId("layers").replaceChildren(...about.layers.map(layerRow));
  byId("likeness").hidden = !about.has_features;
  if (!about.extent) return remember();
  viewer.maxZoomPixelRatio = about.missing ? 100 : 4;
  viewer.addTiledImage({tileSource: source(slide, about), success({item}) {
    if (visit !== state.visit) return viewer.world.removeItem(item);
    view?.length === 3 && view.every(Number.isFinite) && view[2] > 0 ? lookAt(view) : viewer.viewport.goHome(true);
    draw(); remember();
  }});
}

function layerRow(name) {
  const visit = state.visit, legend = element("div", {className: "legend"});
  const box = element("input", {type: "checkbox", checked: state.opacities.has(name), onchange: update});
  const slider = element("input", {type: "range", min: 0, max: 1, step: 0.05, value: state.opacities.get(name) ?? 0.55, ariaLabel: `Opacity of ${name}`, oninput: update});
  let asked = null;
  async function update() {
    box.checked ? state.opacities.set(name, Number(slider.value)) : state.opacities.delete(name);
    legend.hidden = slider.hidden = !box.checked;
    draw();
    if (isShown()) remember();
    if (!box.checked || asked) return;
    legend.replaceChildren("Loading…");
    try {
      const layer = await prepared(await (asked = ask("layer", state.slide.id, {name})));
      if (visit !== state.visit) return;
      state.layers.set(name, layer);
      legend.replaceChildren(...layer.ramp ? ramp(...layer.ramp) : [], ...(layer.legend ?? []).map(([words, colour]) => element("span", {}, swatch(colour), words)), element("span", {className: "quiet"}, layer.note ?? ""));
      draw();
    } catch (error) {
      legend.replaceChildren(element("span", {className: "failed"}, error.message));
      asked = null;
    }
  }
  update();
  return element("div", {}, element("div", {className: "bar"}, element("label", {className: "grow"}, box, ` ${name}`), slider), legend);
}

async function prepared(layer) {
  if (layer.image) await (layer.image = element("img", {src: layer.image})).decode();
  layer.paths = (layer.outlines ?? []).map(([colour, rings]) => [colour, new Path2D(rings.map(ring => `M${ring.join(" ")}Z`).join(""))]);
  return layer;
}

function draw() {
  const canvas = byId("drawing"), pen = canvas.getContext("2d"), {width: across, height: down} = canvas.getBoundingClientRect();
  Object.assign(canvas, {width: across * devicePixelRatio, height: down * devicePixelRatio});
  byId("scale").hidden = !isShown() || !state.about.mpp;
  if (!isShown()) return;
  const seen = viewer.viewport.getBounds(true).times(width()), zoom = across / seen.width;
  pen.scale(zoom * devicePixelRatio, zoom * devicePixelRatio);
  pen.translate(-seen.x, -seen.y);
  Object.assign(pen, {imageSmoothingEnabled: false, lineWidth: 2 / zoom, lineJoin: "round"});
  // From the end, so that the outlines lie on top of the maps.
  for (const name of state.about.layers.toReversed()) {
    if (state.layers.has(name) && state.opacities.has(name)) drawLayer(pen, state.layers.get(name), state.opacities.get(name), seen, zoom);
  }
  for (const [patch, colour] of [[state.patch, "#1d2030"], [state.jumped, "#f5c400"]]) if (patch?.slide_id === state.slide.id) {
    Object.assign(pen, {globalAlpha: 1, strokeStyle: colour, lineWidth: 3 / zoom}).strokeRect(patch.x, patch.y, patch.side, patch.side);
  }
  const most = 140 / zoom * state.about.mpp, power = 10 ** Math.floor(Math.log10(most)), microns = power * [5, 2, 1].find(step => step * power <= most);
  byId("scale").style.width = `${microns / state.about.mpp * zoom}px`;
  byId("scale").textContent = microns >= 1000 ? `${microns / 1000} mm` : `${shown(microns)} µm`;
}

function drawLayer(pen, layer, opacity, seen, zoom) {
  const {corners, side} = layer, lines = Math.min(1, 1.8 * opacity);
  if (corners && side * zoom >= SEPARATE_PIXELS) {
    Object.assign(pen, {globalAlpha: lines, strokeStyle: layer.colour}).beginPath();
    for (let index = 0; index < corners.length; index += 2) {
      const x = corners[index], y = corners[index + 1];
      if (x + side > seen.x && y + side > seen.y && x < seen.x + seen.width && y < seen.y + seen.height) pen.rect(x, y, side, side);
    }
    pen.stroke();
  } else if (layer.image) {
    Object.assign(pen, {globalAlpha: opacity}).drawImage(layer.image, ...layer.box);
  }
  for (const [colour, path] of layer.paths) {
    if (layer.filled) Object.assign(pen, {globalAlpha: opacity / 2, fillStyle: colour}).fill(path, "evenodd");
    Object.assign(pen, {globalAlpha: lines, strokeStyle: colour}).stroke(path);
  }
}

async function findSimilar(id, x, y) {
  const search = ++state.search;
  byId("searched").textContent = "Searching the cohort…";
  const others = byId("others").checked ? {others: 1} : {};
  const answer = await ask("similar", id, {x: Math.max(0, Math.floor(x)), y: Math.max(0, Math.floor(y)), ...others}).catch(error => ({error}));
  if (search !== state.search) return;
  Object.assign(state, {patch: answer.patch, jumped: null});
  byId("searched").textContent = answer.error?.message ?? "The chosen patch, and then the most similar, each with its cosine. Click one to go there.";
  byId("similar").replaceChildren(...(answer.error ? [] : [answer.patch, ...answer.found]).map(patch => {
    const {slide_id, x, y, side} = patch, words = `${slide_id} at (${x}, ${y})`;
    const onclick = () => {
      const view = [x + side / 2, y + side / 2, 5 * side];
      state.jumped = patch === answer.patch ? null : patch;
      slide_id === state.slide.id ? lookAt(view) : open(slides[numbers.get(slide_id)], view);
      draw(); remember();
    };
    return element("button", {title: words, onclick}, element("img", {src: address("patch", slide_id, {x, y, side}), alt: words}),
      element("b", {}, patch.similarity?.toFixed(3) ?? "chosen"), element("br", {}), slide_id);
  }));
  draw();
  if (isShown()) remember();
}

function showList() {
  const index = matches.indexOf(state.slide), first = Math.max(0, Math.min(index - LISTED / 2, matches.length - LISTED));
  const hadFocus = byId("list").contains(document.activeElement), listed = matches.slice(first, first + LISTED);
  byId("list").replaceChildren(...listed.map((slide, place) => element("button", {
    ariaPressed: slide === state.slide, tabIndex: place === Math.max(0, index - first) ? 0 : -1, title: slide.id, onclick: () => open(slide),
  }, slide.id)));
  const current = byId("list").querySelector("[tabindex='0']");
  if (current) byId("list").scrollTop = current.offsetTop - byId("list").offsetTop - byId("list").clientHeight / 2;
  if (hadFocus) current?.focus({preventScroll: true});
  byId("count").textContent = listed.length < matches.length ? `${LISTED} of ${shown(matches.length)} are listed; search for others.` : `${shown(matches.length)} of ${shown(slides.length)}`;
  byId("before").disabled = index <= 0;
  byId("after").disabled = index >= matches.length - 1;
}

function restore() {
  const saved = readAddress();
  const parsed = (text, otherwise) => { try { return JSON.parse(text); } catch { return otherwise; } };
  byId("subject").value = data.subjects.includes(saved.of) ? saved.of : data.subjects[0];
  byId("others").checked = Boolean(saved.others);
  state.opacities = new Map(parsed(saved.layers, [["Tissue", 0.55], ["Lost patches", 0.55]]));
  open(slides[numbers.get(saved.slide) ?? 0], saved.view?.split(",").map(Number));
  if (saved.patch) findSimilar(...parsed(saved.patch, []));
}

const step = by => open(matches[matches.indexOf(state.slide) + by]);
const searchAgain = () => state.patch && findSimilar(state.patch.slide_id, state.patch.x, state.patch.y);
const zoomBy = factor => viewer.viewport.zoomBy(factor).applyConstraints();
const clicks = {before: () => step(-1), after: () => step(1), "zoom-in": () => zoomBy(2), "zoom-out": () => zoomBy(0.5), whole: () => viewer.viewport.goHome()};
for (const [id, onclick] of Object.entries(clicks)) byId(id).onclick = onclick;
byId("subject").append(...data.subjects.map(name => element("option", {value: name}, name)));
byId("subject").onchange = () => { open(state.slide, readAddress().view?.split(",").map(Number)); searchAgain(); };
byId("others").onchange = searchAgain;
byId("search").oninput = () => {
  const isFound = searchFor(byId("search").value);
  matches = slides.filter(slide => isFound(slide.id, slide.text ??= folded([slide.id, ...Object.values(slide.columns)].join("\n"))));
  showList();
};
byId("search").onkeydown = event => { if (event.key === "Enter") open(matches[0]); };
byId("list").onkeydown = event => {
  const by = {ArrowDown: 1, ArrowUp: -1}[event.key];
  if (by) { event.preventDefault(); step(by); }
};
viewer.canvas.ariaLabel = "The slide";
for (const name of ["update-viewport", "after-resize"]) viewer.addHandler(name, draw);
viewer.addHandler("animation-finish", remember);
viewer.addHandler("canvas-click", ({quick, position}) => {
  if (!quick || !isShown() || !state.about.has_features) return;
  const {x, y} = viewer.viewport.pointFromPixel(position).times(width());
  findSimilar(state.slide.id, x, y);
});
viewer.addHandler("canvas-key", event => {
  const {key} = event.originalEvent;
  event.preventDefaultAction = /^[rf]$/i.test(key);  // it would rotate or flip the slide under the layers
  if (key === "Enter" && isShown() && state.about.has_features) findSimilar(state.slide.id, centre().x, centre().y);
});
onhashchange = restore;
restore();
