// The plot of the slides' mean features.

const placed = slides.filter(slide => slide.point);
const colourings = [listed[0], resolution, ...listed.slice(1)];
const GREY = "#b4b7c4";
const LEGEND_VALUES = 20;
const NONE = "no value";
const dots = new Map();
const colouring = () => colourings[byId("colour").value];

function valueOf(slide) {
  const column = colouring();
  const number = column.number?.(slide);
  if (column.number) return number == null ? NONE : rounded(String(number));
  return (column.key ? own(slide.classes, column.key) : column.of(slide)) || NONE;
}

function drawn(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function drawDots() {
  byId("means").hidden = !placed.length;
  byId("colour").append(...colourings.map(({ title }, value) => element("option", { value }, title)));
  byId("colour").onchange = () => colourBy(colouring());
  if (!placed.length) return;
  const [toX, toY] = [0, 1].map(axis => {
    const values = placed.map(slide => slide.point[axis]);
    const low = values.reduce((a, b) => Math.min(a, b), 0);
    const high = values.reduce((a, b) => Math.max(a, b), 0);
    return value => `${high > low ? 7 + (85 * (value - low)) / (high - low) : 50}%`;
  });
  const title = axis => `PC ${axis + 1}: ${Math.round(100 * data.variance[axis])}% of the variance`;
  const plot = byId("scatter");
  plot.append(
    drawn("line", { x1: toX(0), x2: toX(0), y1: 0, y2: "95%", stroke: "#e1e2ea" }),
    drawn("line", { x1: 16, x2: "100%", y1: toY(0), y2: toY(0), stroke: "#e1e2ea" }),
    drawn("text", { x: "100%", y: "99%", "text-anchor": "end" }, title(0)),
    drawn("text", { transform: "translate(10 0) rotate(-90)", "text-anchor": "end" }, title(1)),
  );
  for (const slide of placed) {
    const attributes = {
      cx: toX(slide.point[0]),
      cy: toY(slide.point[1]),
      r: placed.length > 500 ? 2.5 : 6,
      role: "button",
      tabindex: -1,
    };
    dots.set(
      slide,
      Object.assign(plot.appendChild(drawn("circle", attributes, drawn("title", {}, slide.id))), { slide }),
    );
  }
  plot.onclick = event => choose(event.target.slide);
  plot.onkeydown = event => {
    const from = event.target.slide;
    const way = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (event.key === "Enter") reveal(from);
    if (!way) return;
    event.preventDefault();
    const offset = slide => slide.point.map((value, axis) => value - from.point[axis]);
    const distance = slide => Math.hypot(...offset(slide));
    const ahead = placed.filter(slide => offset(slide)[0] * way[0] + offset(slide)[1] * way[1] > 0);
    choose(ahead.sort((a, b) => distance(a) - distance(b))[0] ?? from);
    dots.get(view.chosen).focus();
  };
}

// A site that the features give away comes first, then any such column, then one that varies.
function firstColouring() {
  const rank = column => (column.is_flagged ? 2 + column.is_site + column.score : Number(column.score != null));
  return colourings.reduce((best, column) => (rank(column) > rank(best) ? column : best));
}

function shade(share) {
  const place = share * (HEAT.length - 1);
  const first = Math.min(Math.floor(place), HEAT.length - 2);
  return `color-mix(in srgb, ${HEAT[first + 1]} ${100 * (place - first)}%, ${HEAT[first]})`;
}

function colourBy(column, picked = null) {
  byId("colour").value = colourings.indexOf(column);
  view.picked = picked;
  const members = new Map();
  const palette = new Map();
  for (const slide of placed) {
    if (!members.has(valueOf(slide))) members.set(valueOf(slide), []);
    members.get(valueOf(slide)).push(slide);
  }
  const number = value => column.number(members.get(value)[0]);
  const values = [...members.keys()]
    .filter(value => value !== NONE)
    .sort(column.number ? (a, b) => number(a) - number(b) : collator.compare);
  const [low, high] = column.number && values.length ? [values[0], values.at(-1)].map(number) : [];
  values.forEach((value, index) =>
    palette.set(
      value,
      column.number ? shade((number(value) - low) / (high - low || 1)) : data.colours[index % data.colours.length],
    ),
  );
  if (members.has(NONE)) palette.set(NONE, GREY);
  for (const [slide, dot] of dots) dot.style.fill = palette.get(valueOf(slide));
  const isScale = column.number && values.length > 1;
  const isMany = column.number && values.length > LEGEND_VALUES;
  byId("legend").replaceChildren(
    ...(isScale ? ramp(values[0], values.at(-1)) : []),
    ...[...palette]
      .filter(([value]) => !isMany || value === NONE)
      .slice(0, 500)
      .map(([value, colour]) =>
        element(
          "button",
          {
            value,
            onclick: () => {
              view.picked = view.picked === value ? null : value;
              show();
            },
          },
          swatch(colour),
          `${value} (${shown(members.get(value).length)})`,
        ),
      ),
  );
  byId("score").textContent = column.verdict ?? "";
  show();
}

function markDots() {
  const current = dots.has(view.chosen) ? view.chosen : placed[0];
  for (const [slide, dot] of dots) {
    dot.classList.toggle("chosen", slide === view.chosen);
    dot.classList.toggle("faded", view.picked != null && valueOf(slide) !== view.picked);
    if (dot.tabIndex !== -(slide !== current)) dot.tabIndex = slide === current ? 0 : -1;
  }
  for (const button of byId("legend").querySelectorAll("button")) button.ariaPressed = button.value === view.picked;
  byId("pointed").replaceChildren(
    ...(dots.has(view.chosen) ? [`Chosen: ${view.chosen.id}, ${valueOf(view.chosen)}`] : []),
  );
}
