const PAGE_ROWS = 50, LISTED_TROUBLES = 200, slides = data.slides;
const collator = new Intl.Collator("en", {numeric: true});
const own = (object, key) => Object.hasOwn(object, key) ? object[key] : null;
const listed = data.columns.map(column => ({
  ...column,
  of: slide => column.key === null ? slide.scanner : own(slide.columns, column.key) ?? "",
  number: column.is_number ? slide => own(slide.numbers, column.key) : null,
}));
const measured = (title, name) => ({title, of: slide => slide[name], number: slide => slide[name]});
const resolution = measured("Scan µm/px", "mpp");
const columns = [
  {title: "Slide", of: slide => slide.id},
  {title: "State", of: slide => slide.state, style: slide => slide.state},
  measured("Patches", "patches"),
  {title: "Flags", of: slide => slide.flags.map(flag => flag[0]).join(", "), style: () => "flagged"},
  listed[0], resolution, measured("Patch µm", "field"), ...listed.slice(1),
];
const VIEWS = {
  tiled: ["Patches", 0.5, "Green squares are patches. Any tissue that keeps its own colour was not tiled."],
  features: ["Features", 0.7, "The cohort's first three principal components as colour. Patches of one colour have similar features."],
  slide: ["Slide alone", 0, "The slide."],
};
const view = {sort: -1, direction: 1, page: 0, chosen: null, picture: "tiled", zoom: 1, picked: null};
let matches = [];

function showTotals() {
  const count = state => slides.filter(slide => slide.state === state).length, given = listed.filter(column => column.is_flagged);
  const totals = [
    ["slides", slides.length], ["done", count("done")], ["empty", count("empty")], ["failed", count("failed")],
    ["pending", count("pending") + count("running")],
    ["flagged", slides.filter(slide => slide.flags.length).length + given.length],
    ["patches", slides.reduce((sum, slide) => sum + slide.patches, 0)],
  ];
  byId("totals").append(...totals.map(([name, value]) =>
    element("div", {className: "total"}, element("b", {className: value && name !== "patches" ? name : ""}, shown(value)), name)));
  byId("batches").hidden = !given.length;
  byId("batches").append(...given.map(column => element("p", {},
    "The features predict ", element("b", {}, column.title), ` with a score of ${column.score}, where 0 is chance and 1 is perfect. `,
    column.is_site ? "That is a batch effect, which a model could learn in place of the disease. " : "Unless that is the biology you study, it is a batch effect. ",
    element("button", {className: "link", onclick: () => { colourBy(column); byId("means").scrollIntoView(); }}, "Show the plot"))));
}

function showTroubles() {
  const groups = new Map();
  for (const slide of slides.filter(slide => slide.remedy || slide.state === "failed")) {
    const key = `${slide.cause ?? slide.reason}\n${slide.remedy}`;
    groups.has(key) ? groups.get(key).push(slide) : groups.set(key, [slide]);
  }
  for (const group of [...groups.values()].sort((a, b) => b.length - a.length)) {
    const [first] = group, isAlike = group.every(slide => slide.reason === first.reason);
    const lines = group.slice(0, LISTED_TROUBLES).map(slide => element("p", {},
      element("button", {className: "link", onclick: () => reveal(slide)}, slide.id), `: ${slide.reason}`));
    if (group.length > lines.length) lines.push(element("p", {}, `and ${shown(group.length - lines.length)} more, in the table`));
    const title = element("b", {}, group.length > 1 ? `${shown(group.length)} slides` : first.id);
    byId("troubles").append(
      element("details", {}, element("summary", {}, title, `: ${isAlike ? first.reason : first.cause}`), element("div", {}, ...lines)),
      element("p", {className: "remedy"}, first.remedy && `Remedy: ${first.remedy}`));
    byId("troubles").hidden = false;
  }
}

function filter() {
  const isFound = searchFor(byId("search").value), onlyFlagged = byId("flagged").checked, column = columns[view.sort];
  matches = slides.filter(slide => {
    slide.text ??= folded([...columns.map(each => each.of(slide)), slide.file, slide.reason, slide.remedy].join("\n"));
    return isFound(slide.id, slide.text) && (!onlyFlagged || slide.flags.length || slide.state !== "done");
  });
  const key = column?.number ?? (slide => column.of(slide) || null);
  const order = (a, b) => a === null || b === null ? (a === null) - (b === null) : view.direction * (column.number ? a - b : collator.compare(a, b));
  if (column) matches.sort((a, b) => order(key(a), key(b)));
  if (!matches.includes(view.chosen)) view.chosen = matches[0] ?? null;
}

function showTable() {
  const first = view.page * PAGE_ROWS, page = matches.slice(first, first + PAGE_ROWS), hadFocus = byId("rows").contains(document.activeElement);
  [...byId("head").children].forEach((cell, index) => {
    cell.ariaSort = index === view.sort ? (view.direction > 0 ? "ascending" : "descending") : null;
    cell.firstChild.textContent = columns[index].title + (index === view.sort ? (view.direction > 0 ? " ▲" : " ▼") : "");
  });
  const current = page.includes(view.chosen) ? view.chosen : page[0];
  byId("rows").replaceChildren(...page.map(slide => element(
    "tr", {className: slide === view.chosen ? "chosen" : "", tabIndex: slide === current ? 0 : -1, slide, onclick: () => choose(slide)},
    ...columns.map(each => element("td", {className: each.number ? "number" : each.style?.(slide) ?? ""}, shown(each.of(slide)))))));
  if (hadFocus) byId("rows").querySelector("[tabindex='0']")?.focus({preventScroll: true});
  byId("count").textContent = matches.length ? `${shown(first + 1)} to ${shown(first + page.length)} of ${shown(matches.length)}` : "No slide matches.";
  byId("previous").disabled = !view.page;
  byId("next").disabled = first + PAGE_ROWS >= matches.length;
}

// The slide's picture with a layer on it, as large as fits that width and height.
function stack(slide, name, width, height) {
  const layer = slide[name], [across, down] = slide.extent ?? [4, 3], percent = (part, whole) => `${100 * part / whole}%`;
  const node = element("div", {className: "stack", style: `aspect-ratio: ${across} / ${down}; width: min(${width}, ${height} * ${across / down})`});
  const filter = name === "features" ? "grayscale(1)" : "none";
  if (slide.thumbnail) node.append(element("img", {src: slide.thumbnail, alt: slide.id, style: `object-fit: ${slide.extent ? "fill" : "contain"}; filter: ${filter}`}));
  if (layer) {
    const [x, y, w, h] = layer.box;
    const place = `left: ${percent(x, across)}; top: ${percent(y, down)}; width: ${percent(w, across)}; height: ${percent(h, down)}`;
    node.append(element("img", {src: layer.image, alt: VIEWS[name][0], className: "layer", style: `${place}; opacity: ${slide.thumbnail ? VIEWS[name][1] : 1}`}));
  }
  return node;
}

function showDetail() {
  const slide = view.chosen, index = matches.indexOf(slide);
  byId("name").textContent = byId("large-name").textContent = slide?.id ?? "No slide matches";
  byId("before").disabled = index <= 0;
  byId("after").disabled = index >= matches.length - 1;
  byId("about").replaceChildren(...!slide ? [] : [
    element("p", {className: slide.state}, slide.state === "done" ? `${shown(slide.patches)} patches` : `${slide.state}: ${slide.reason}`),
    element("p", {className: "remedy"}, slide.remedy && `Remedy: ${slide.remedy}`),
    ...slide.flags.map(flag => element("p", {className: "flagged"}, flag[1]))]);
  const offered = Object.keys(VIEWS).filter(name => slide?.[name === "slide" ? "thumbnail" : name]);
  const name = offered.includes(view.picture) ? view.picture : offered[0];
  for (const button of document.querySelectorAll("[data-view]")) {
    button.hidden = !offered.includes(button.dataset.view);
    button.ariaPressed = button.dataset.view === name;
  }
  byId("enlarge").hidden = !name;
  const remark = slide?.is_drawn_on ? " The slide was not read, so this is tiling's own picture, whose green line is the tissue's outline." : "";
  byId("picture").replaceChildren(...!name ? [] : [
    Object.assign(stack(slide, name, "100%", innerWidth > 900 ? "68vh" : "32vh"), {onclick: enlarge}), element("figcaption", {}, VIEWS[name][2] + remark)]);
  if (byId("dialog").open && name) byId("large").replaceChildren(stack(slide, name, `${100 * view.zoom}%`, `${82 * view.zoom}vh`));
}

function enlarge() {
  byId("dialog").showModal();
  zoom(0);
}

function zoom(factor) {
  const box = byId("large"), centre = [(box.scrollLeft + box.clientWidth / 2) / box.scrollWidth, (box.scrollTop + box.clientHeight / 2) / box.scrollHeight];
  view.zoom = Math.min(8, Math.max(1, view.zoom * factor));
  showDetail();
  box.scrollTo(centre[0] * box.scrollWidth - box.clientWidth / 2, centre[1] * box.scrollHeight - box.clientHeight / 2);
}

function show() {
  showTable(); showDetail(); markDots();
  writeAddress({
    slide: view.chosen?.id, search: byId("search").value, flagged: byId("flagged").checked, page: view.page || null, picture: view.picture,
    sort: view.sort < 0 ? null : view.direction * (view.sort + 1), colour: byId("colour").value, picked: view.picked,
  });
}

function choose(slide) {
  if (!slide) return;
  if (!matches.includes(slide)) {
    byId("search").value = "";
    byId("flagged").checked = false;
    filter();
  }
  Object.assign(view, {chosen: slide, page: Math.floor(matches.indexOf(slide) / PAGE_ROWS)});
  show();
}

const step = by => choose(matches[matches.indexOf(view.chosen) + by]);

function reveal(slide) {
  choose(slide);
  byId("rows").querySelector(".chosen").focus();
}

function restore() {
  const saved = readAddress(), sort = Number(saved.sort) || 0;
  byId("search").value = saved.search ?? "";
  byId("flagged").checked = Boolean(saved.flagged);
  Object.assign(view, {
    sort: Math.abs(sort) - 1, direction: Math.sign(sort) || 1, page: Number(saved.page) || 0, picture: saved.picture ?? "tiled",
    chosen: slides.find(slide => slide.id === saved.slide) ?? slides.find(slide => slide.state === "done"),
  });
  filter();
  colourBy(colourings[saved.colour] ?? firstColouring(), saved.picked);
}

function start() {
  const refilter = () => { view.page = 0; filter(); show(); };
  byId("head").append(...columns.map((column, index) => element("th", {className: column.number ? "number" : "", scope: "col", onclick() {
    Object.assign(view, {direction: view.sort === index ? -view.direction : 1, sort: index});
    refilter();
  }}, element("button", {}))));
  for (const bar of ["views", "large-views"]) for (const [name, [title]] of Object.entries(VIEWS)) {
    byId(bar).appendChild(element("button", {onclick: () => { view.picture = name; show(); }}, title)).dataset.view = name;
  }
  byId("views").append(element("button", {id: "enlarge", onclick: enlarge}, "Enlarge"));
  byId("search").oninput = byId("flagged").onchange = refilter;
  const clicks = {
    previous: () => { view.page--; show(); }, next: () => { view.page++; show(); }, before: () => step(-1), after: () => step(1),
    "zoom-in": () => zoom(2), "zoom-out": () => zoom(0.5), close: () => byId("dialog").close(), "to-methods": () => byId("methods").focus(),
  };
  for (const [id, onclick] of Object.entries(clicks)) byId(id).onclick = onclick;
  byId("rows").onkeydown = event => {
    const by = {ArrowDown: 1, ArrowUp: -1, Enter: 0, " ": 0}[event.key];
    if (by === undefined) return;
    event.preventDefault();
    choose(matches[matches.indexOf(event.target.slide) + by]);
    document.activeElement.scrollIntoView({block: "nearest", inline: "start"});
  };
  showTotals(); showTroubles(); drawDots(); restore();
  onhashchange = onpageshow = restore;
}
