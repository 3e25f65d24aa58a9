// The panel of layers.

const WHY_ABSENT = {
  Annotations: "This slide has no annotations.",
  "Attention of": "That model or method has not seen this slide, or the slide was redone since.",
  "Evidence of": "That model has not seen this slide, or the slide was redone since.",
};

function showLayers() {
  const offered = state.about.layers;
  const absent = [...state.opacities.keys()].filter(name => !offered.includes(name) && !USUAL_LAYERS.includes(name));
  byId("layers").replaceChildren(...offered.map(layerRow), ...absent.map(absentRow));
}

function absentRow(name) {
  const kind = Object.keys(WHY_ABSENT).find(start => name.startsWith(start));
  return element(
    "div",
    { className: "quiet" },
    `${name}: ${WHY_ABSENT[kind] ?? "This slide has no features to draw it from."}`,
  );
}

function layerRow(name) {
  const visit = state.visit;
  const legend = element("div", { className: "legend" });
  const box = element("input", { type: "checkbox", checked: state.opacities.has(name), onchange: update });
  const slider = element("input", {
    type: "range",
    min: 0,
    max: 1,
    step: 0.05,
    value: state.opacities.get(name) ?? 0.55,
    ariaLabel: `Opacity of ${name}`,
    oninput: update,
  });
  let asked = null;
  async function update() {
    if (box.checked) state.opacities.set(name, Number(slider.value));
    else state.opacities.delete(name);
    legend.hidden = slider.hidden = !box.checked;
    draw();
    if (isShown()) remember();
    if (!box.checked || asked) return;
    legend.replaceChildren("Loading…");
    try {
      asked = ask("layer", state.slide.id, { name });
      const layer = await prepared(await asked);
      if (visit !== state.visit) return;
      state.layers.set(name, layer);
      legend.replaceChildren(...legendOf(layer));
      draw();
    } catch (error) {
      legend.replaceChildren(element("span", { className: "failed" }, error.message));
      asked = null;
    }
  }
  update();
  return element(
    "div",
    {},
    element("div", { className: "bar" }, element("label", { className: "grow" }, box, ` ${name}`), slider),
    legend,
  );
}

async function prepared(layer) {
  if (layer.image) {
    layer.image = element("img", { src: layer.image });
    await layer.image.decode();
  }
  layer.paths = (layer.outlines ?? []).map(([colour, rings]) => [
    colour,
    new Path2D(rings.map(ring => `M${ring.join(" ")}Z`).join("")),
  ]);
  return layer;
}

function legendOf(layer) {
  const scale = layer.ramp ? ramp(...layer.ramp) : [];
  const classes = (layer.legend ?? []).map(([words, colour]) => element("span", {}, swatch(colour), words));
  return [...scale, ...classes, element("span", { className: "quiet" }, layer.note ?? "")];
}
