// The panel of layers.

function showLayers() {
  const offered = state.about.layers;
  const absent = [...state.opacities.keys()].filter(name => !offered.includes(name) && !USUAL_LAYERS.includes(name));
  byId("layers").replaceChildren(...offered.map(layerRow), ...absent.map(absentRow));
}

function absentRow(name) {
  const reasons = state.about.why_absent;
  const starts = Object.keys(reasons).filter(start => name.startsWith(start));
  const [longest] = starts.sort((first, second) => second.length - first.length);
  return element("div", { className: "quiet" }, `${name}: ${reasons[longest]}`);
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
      state.lacksTiles ||= error.message === STOPPED;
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
  const note = element("span", { className: "quiet" }, layer.note ?? "");
  return [...scale, ...classes, note, layer.naming ? namingForm(layer.naming) : ""];
}

// The viewer changes nothing, so it gives the line that renames a map's classes.
function namingForm({ command, classes }) {
  const line = element("code", {});
  const copy = element("button", { className: "copy", hidden: true }, "Copy");
  const fields = classes.map(name => element("input", { ariaLabel: `New name of ${name}`, oninput }));
  function oninput() {
    const words = classes.flatMap((name, index) => {
      const typed = fields[index].value.trim();
      return typed ? [shellWord(`--rename=${name}=${typed}`)] : [];
    });
    line.textContent = words.length ? [command, ...words].join(" ") : "";
    Object.assign(copy, { hidden: !words.length, textContent: "Copy" });
  }
  const rows = classes.map((name, index) => element("label", { className: "bar" }, name, fields[index]));
  return element("details", { className: "naming" }, element("summary", {}, "Name the classes"), ...rows, line, copy);
}
