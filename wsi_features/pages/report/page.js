"use strict";
// Ids and labels reach the page only as text nodes.
const PAGE_ROWS = 50, LISTED_TROUBLES = 200, GREY = "#b4b7c4";
const COLOURS = ["#3e63dd", "#e5731a", "#12a594", "#d6409f", "#8e4ec6", "#8a9a12", "#0b9bd6", "#a1622f", "#e5484d"];
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent), slides = data.slides;
const shown = value => typeof value === "number" ? value.toLocaleString("en", {maximumFractionDigits: 4}) : value ?? "";
const collator = new Intl.Collator("en", {numeric: true});

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const labels = [...new Set(slides.flatMap(slide => Object.keys(slide.columns)))]
  .map(title => ({title, of: slide => Object.hasOwn(slide.columns, title) ? slide.columns[title] : ""}));
const scanner = {title: "Scanner", of: slide => slide.scanner};
const resolution = {title: "µm/px", of: slide => slide.mpp, number: true};
const columns = [
  {title: "Slide", of: slide => slide.id},
  {title: "State", of: slide => slide.state, style: slide => slide.state},
  {title: "Patches", of: slide => slide.patches, number: true},
  {title: "Flags", of: slide => slide.flags.map(flag => flag[0]).join(", "), style: () => "flagged"},
  scanner, resolution,
  {title: "Patch µm", of: slide => slide.field, number: true},
  ...labels,
];
const placed = slides.filter(slide => slide.point);
const view = {column: null, direction: 1, page: 0, chosen: placed[0] ?? slides[0], spots: []};

function showTotals() {
  const {grid, pooling, precision} = data.recipe;
  const others = Object.entries(data.others).map(([name, states]) =>
    `also ${name}: ${Object.entries(states).map(([state, count]) => `${shown(count)} ${state}`).join(", ")}`);
  document.title = byId("title").textContent = `Features in ${data.title}`;
  byId("recipe").textContent = [data.encoder, grid ? `${grid.patch_size} px at ${grid.mpp} µm/px` : "given bags",
    `${pooling} pooling`, precision, ...others].join(" · ");
  const count = state => slides.filter(slide => slide.state === state).length;
  const totals = {
    slides: slides.length, done: count("done"), empty: count("empty"), failed: count("failed"),
    pending: count("pending") + count("running"), flagged: slides.filter(slide => slide.flags.length).length,
    patches: slides.reduce((sum, slide) => sum + slide.patches, 0),
  };
  byId("totals").append(...Object.entries(totals).map(([name, value]) =>
    element("div", {className: "total"}, element("b", {className: value ? name : ""}, shown(value)), name)));
}

function showTroubles() {
  const troubled = slides.filter(slide => slide.remedy);
  for (const remedy of new Set(troubled.map(slide => slide.remedy))) {
    const group = troubled.filter(slide => slide.remedy === remedy);
    const lines = group.slice(0, LISTED_TROUBLES).map(slide => element("p", {}, element("b", {}, slide.id), `: ${slide.reason}`));
    if (group.length > lines.length) lines.push(element("p", {}, `and ${shown(group.length - lines.length)} more, in the table`));
    byId("troubles").append(element("div", {}, ...lines), element("p", {className: "remedy"}, `Remedy: ${remedy}`));
    byId("troubles").hidden = false;
  }
}

function showTable() {
  const words = byId("search").value.toLowerCase().split(/\s+/), onlyFlagged = byId("flagged").checked;
  const matches = slides.filter(slide => {
    slide.text ??= columns.map(column => column.of(slide)).join("\n").toLowerCase();
    return words.every(word => slide.text.includes(word)) && (!onlyFlagged || slide.flags.length || slide.state !== "done");
  });
  const {column, direction} = view;
  if (column) matches.sort((a, b) => direction * (column.number ? column.of(a) - column.of(b) : collator.compare(column.of(a), column.of(b))));
  const first = view.page * PAGE_ROWS, page = matches.slice(first, first + PAGE_ROWS);
  byId("head").replaceChildren(...columns.map(each => element("th", {className: each.number ? "number" : "", onclick: () => sortBy(each)},
    each.title, each === column ? (direction > 0 ? " ▲" : " ▼") : "")));
  byId("rows").replaceChildren(...page.map(slide => element("tr", {className: slide === view.chosen ? "chosen" : "", onclick: () => choose(slide)},
    ...columns.map(each => element("td", {className: each.number ? "number" : each.style?.(slide) ?? ""}, shown(each.of(slide)))))));
  byId("count").textContent = matches.length ? `${shown(first + 1)} to ${shown(first + page.length)} of ${shown(matches.length)}` : "No slide matches.";
  byId("previous").disabled = !view.page;
  byId("next").disabled = first + PAGE_ROWS >= matches.length;
}

function sortBy(column) {
  Object.assign(view, {direction: view.column === column ? -view.direction : 1, column, page: 0});
  showTable();
}

function showDetail() {
  const slide = view.chosen;
  if (!slide) return;
  const figure = (src, caption) => src ? element("figure", {}, element("img", {src, alt: caption}), element("figcaption", {}, caption)) : "";
  byId("detail").replaceChildren(
    element("div", {className: "bar"}, element("h2", {}, slide.id), element("span", {className: slide.state},
      slide.state === "done" ? `${shown(slide.patches)} patches` : slide.state)),
    element("p", {}, slide.reason),
    ...slide.flags.map(flag => element("p", {className: "flagged"}, flag[1])),
    element("div", {className: "pictures"}, figure(slide.thumbnail, "Patches"),
      figure(slide.map, "Features: the cohort's first three components as colour")));
}

function choose(slide) {
  view.chosen = slide;
  showDetail(); showTable(); showScatter();
  byId("detail").scrollIntoView({block: "nearest"});
}

const colourings = [scanner, resolution, ...labels];

function colouring() {
  const {of} = colourings[byId("colour").selectedIndex], counts = new Map();
  for (const slide of placed) counts.set(String(of(slide) ?? ""), (counts.get(String(of(slide) ?? "")) ?? 0) + 1);
  const values = [...counts.keys()].filter(Boolean).sort((a, b) => counts.get(b) - counts.get(a));
  if (values.length > COLOURS.length && values.every(value => isFinite(value))) {
    const low = Math.min(...values), high = Math.max(...values);
    const shade = value => `hsl(${260 - 220 * (value - low) / (high - low)} 65% 48%)`;
    return {legend: [low, (low + high) / 2, high].map(value => [shown(value), shade(value)]), colour: slide => of(slide) ? shade(of(slide)) : GREY};
  }
  const palette = new Map(values.slice(0, COLOURS.length).map((value, index) => [value, COLOURS[index]]));
  const rest = counts.size > palette.size ? [["other or none", GREY]] : [];
  return {legend: [...palette, ...rest], colour: slide => palette.get(String(of(slide))) ?? GREY};
}

function showScatter() {
  const canvas = byId("scatter"), {width, height} = canvas.getBoundingClientRect(), pen = canvas.getContext("2d");
  Object.assign(canvas, {width: width * devicePixelRatio, height: height * devicePixelRatio});
  pen.scale(devicePixelRatio, devicePixelRatio);
  const [toX, toY] = [width, height].map((length, axis) => {
    const values = placed.map(slide => slide.point[axis]);
    const low = values.reduce((a, b) => Math.min(a, b), 0), high = values.reduce((a, b) => Math.max(a, b), 0);
    return value => 18 + (length - 36) * (high > low ? (value - low) / (high - low) : 0.5);
  });
  pen.fillStyle = "#ececf2";
  pen.fillRect(toX(0), 0, 1, height); pen.fillRect(0, toY(0), width, 1);
  pen.fillStyle = "#656a80";
  pen.fillText("PC 1", width - 24, toY(0) - 5); pen.fillText("PC 2", toX(0) + 5, 10);
  const {legend, colour} = colouring(), radius = placed.length > 500 ? 2.2 : 5;
  const dot = (x, y, size) => { pen.beginPath(); pen.arc(x, y, size, 0, 7); };
  view.spots = placed.map(slide => ({slide, x: toX(slide.point[0]), y: toY(slide.point[1])}));
  pen.globalAlpha = 0.8;
  for (const {slide, x, y} of view.spots) { pen.fillStyle = colour(slide); dot(x, y, radius); pen.fill(); }
  for (const {slide, x, y} of view.spots) if (slide === view.chosen) { dot(x, y, radius + 4); pen.stroke(); }
  byId("legend").replaceChildren(...legend.map(([name, fill]) => element("span", {}, element("i", {style: `background: ${fill}`}), name)));
}

function spotAt(event) {
  const distance = spot => Math.hypot(spot.x - event.offsetX, spot.y - event.offsetY);
  return view.spots.filter(spot => distance(spot) < 12).sort((a, b) => distance(a) - distance(b))[0];
}

byId("colour").append(...colourings.map(({title}) => element("option", {}, title)));
byId("colour").onchange = window.onresize = showScatter;
byId("scatter").onclick = event => spotAt(event) && choose(spotAt(event).slide);
byId("scatter").onmousemove = event => { event.target.title = spotAt(event)?.slide.id ?? ""; };
byId("search").oninput = byId("flagged").onchange = () => { view.page = 0; showTable(); };
byId("previous").onclick = () => { view.page--; showTable(); };
byId("next").onclick = () => { view.page++; showTable(); };
showTotals(); showTroubles(); showTable(); showDetail(); showScatter();
