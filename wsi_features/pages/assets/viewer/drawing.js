// Drawing the layers, the chosen patch and the scale bar over the slide.

const SEPARATE_PIXELS = 14;
const LONGEST_SCALE = 140;

function draw() {
  const canvas = byId("drawing");
  const pen = canvas.getContext("2d");
  const { width: across, height: down } = canvas.getBoundingClientRect();
  Object.assign(canvas, { width: across * devicePixelRatio, height: down * devicePixelRatio });
  byId("scale").hidden = !isShown() || !state.about.mpp;
  if (!isShown()) return;
  const seen = viewer.viewport.getBounds(true).times(width());
  const zoom = across / seen.width;
  pen.scale(zoom * devicePixelRatio, zoom * devicePixelRatio);
  pen.translate(-seen.x, -seen.y);
  Object.assign(pen, { imageSmoothingEnabled: false, lineWidth: 2 / zoom, lineJoin: "round" });
  // From the end, so that the outlines lie on top of the maps.
  const names = state.about.layers.filter(name => state.layers.has(name) && state.opacities.has(name));
  // A fill over a map would give colours that no legend has.
  const mayFill = !names.some(name => state.layers.get(name).image && !state.layers.get(name).corners);
  for (const name of names.toReversed()) {
    const layer = state.layers.get(name);
    drawLayer(pen, { ...layer, filled: layer.filled && mayFill }, state.opacities.get(name), seen, zoom);
  }
  for (const [patch, colour] of [
    [state.patch, "#1d2030"],
    [state.jumped, "#f5c400"],
  ])
    if (patch?.slide_id === state.slide.id) {
      Object.assign(pen, { globalAlpha: 1, strokeStyle: colour, lineWidth: 3 / zoom }).strokeRect(
        patch.x,
        patch.y,
        patch.side,
        patch.side,
      );
    }
  drawScale(zoom);
}

function drawScale(zoom) {
  const most = (LONGEST_SCALE / zoom) * state.about.mpp;
  const power = 10 ** Math.floor(Math.log10(most));
  const microns = power * [5, 2, 1].find(step => step * power <= most);
  byId("scale").style.width = `${(microns / state.about.mpp) * zoom}px`;
  byId("scale").textContent = microns >= 1000 ? `${microns / 1000} mm` : `${shown(microns)} µm`;
}

function drawLayer(pen, layer, opacity, seen, zoom) {
  const { corners, side } = layer;
  const lines = Math.min(1, 1.8 * opacity);
  if (corners && side * zoom >= SEPARATE_PIXELS) {
    Object.assign(pen, { globalAlpha: lines, strokeStyle: layer.colour }).beginPath();
    for (let index = 0; index < corners.length; index += 2) {
      const x = corners[index];
      const y = corners[index + 1];
      if (x + side > seen.x && y + side > seen.y && x < seen.x + seen.width && y < seen.y + seen.height)
        pen.rect(x, y, side, side);
    }
    pen.stroke();
  } else if (layer.image) {
    Object.assign(pen, { globalAlpha: opacity }).drawImage(layer.image, ...layer.box);
  }
  for (const [colour, path] of layer.paths) {
    if (layer.filled) Object.assign(pen, { globalAlpha: opacity / 2, fillStyle: colour }).fill(path, "evenodd");
    Object.assign(pen, { globalAlpha: lines, strokeStyle: colour }).stroke(path);
  }
}
