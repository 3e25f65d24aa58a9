// The report's state, and what ties its parts together.

const PAGE_ROWS = 50;
const LISTED_TROUBLES = 200;
const slides = data.slides;
// A computed value such as 16.200000000000003 keeps four digits, or two decimals if that is more.
function rounded(cell) {
  if (!/^-?\d*[.,]\d{5,}(e-?\d+)?$/i.test(cell)) return cell;
  const number = Number(cell.replace(",", "."));
  return String(Number(Math.abs(number) < 100 ? number.toPrecision(4) : number.toFixed(2)));
}

const listed = data.columns.map(column => ({
  ...column,
  of: slide => (column.key === null ? slide.scanner : rounded(own(slide.columns, column.key) ?? "")),
  number: column.is_number ? slide => own(slide.numbers, column.key) : null,
}));
const measured = (title, name) => ({ title, of: slide => slide[name], number: slide => slide[name] });
const resolution = measured("Scan µm/px", "mpp");
const columns = [
  { title: "Slide", of: slide => slide.id },
  { title: "State", of: slide => slide.state, style: slide => slide.state },
  measured("Patches", "patches"),
  { title: "Flags", of: slide => slide.flags.map(flag => flag[0]).join(", "), style: () => "flagged" },
  ...listed.slice(1),
  listed[0],
  resolution,
  measured("Patch µm", "field"),
];
const VIEWS = {
  tiled: ["Patches", 0.5, "Green squares are patches. Red ones could not be read."],
  features: [
    "Features",
    0.7,
    "The cohort's first three principal components as colour. Patches of one colour have similar features.",
  ],
  slide: ["Slide alone", 0, "The slide."],
};
const view = { sort: -1, direction: 1, page: 0, chosen: null, picture: "tiled", zoom: 1, picked: null, flag: null };
let matches = [];

function show() {
  showTable();
  showDetail();
  markDots();
  showMarks();
  for (const button of byId("kinds").querySelectorAll("button")) button.ariaPressed = button.value === view.flag;
  writeAddress({
    slide: view.chosen?.id,
    search: byId("search").value,
    flagged: byId("flagged").checked,
    page: view.page || null,
    picture: view.picture,
    sort: view.sort < 0 ? null : view.direction * (view.sort + 1),
    colour: byId("colour").value,
    picked: view.picked,
    flag: view.flag,
    marked: [...marked].map(slide => slide.id).join("\n"),
    reason: byId("reason").value,
  });
}

function choose(slide) {
  if (!slide) return;
  if (!matches.includes(slide)) {
    byId("search").value = "";
    byId("flagged").checked = false;
    view.flag = null;
    filter();
  }
  Object.assign(view, { chosen: slide, page: Math.floor(matches.indexOf(slide) / PAGE_ROWS) });
  show();
}

// After a search with one match, the steps lead on through all the slides.
function neighbour(by) {
  const among = matches.length === 1 ? slides : matches;
  return among[among.indexOf(view.chosen) + by];
}

const step = by => choose(neighbour(by));

function reveal(slide) {
  choose(slide);
  byId("rows").querySelector(".chosen").focus();
}

function restore() {
  const saved = readAddress();
  const sort = Number(saved.sort) || 0;
  byId("search").value = saved.search ?? "";
  byId("flagged").checked = Boolean(saved.flagged);
  Object.assign(view, {
    sort: Math.abs(sort) - 1,
    direction: Math.sign(sort) || 1,
    page: Number(saved.page) || 0,
    flag: saved.flag ?? null,
    picture: saved.picture ?? "tiled",
    chosen: slides.find(slide => slide.id === saved.slide) ?? slides.find(slide => slide.state === "done"),
  });
  restoreMarks(saved);
  filter();
  colourBy(colourings[saved.colour] ?? firstColouring(), saved.picked);
}

function start() {
  const refilter = () => {
    view.page = 0;
    filter();
    show();
  };
  byId("head").append(
    ...columns.map((column, index) =>
      element(
        "th",
        {
          className: column.number ? "number" : "",
          scope: "col",
          onclick() {
            Object.assign(view, { direction: view.sort === index ? -view.direction : 1, sort: index });
            refilter();
          },
        },
        element("button", {}),
      ),
    ),
  );
  for (const bar of ["views", "large-views"])
    for (const [name, [title]] of Object.entries(VIEWS)) {
      byId(bar).appendChild(
        element(
          "button",
          {
            onclick: () => {
              view.picture = name;
              show();
            },
          },
          title,
        ),
      ).dataset.view = name;
    }
  byId("views").append(element("button", { id: "enlarge", onclick: enlarge }, "Enlarge"));
  byId("search").oninput = byId("flagged").onchange = refilter;
  const clicks = {
    previous: () => {
      view.page--;
      show();
    },
    next: () => {
      view.page++;
      show();
    },
    before: () => step(-1),
    after: () => step(1),
    "large-before": () => step(-1),
    "large-after": () => step(1),
    "zoom-in": () => zoom(2),
    "zoom-out": () => zoom(0.5),
    close: () => byId("dialog").close(),
    "to-methods": () => byId("methods").focus(),
  };
  for (const [id, onclick] of Object.entries(clicks)) byId(id).onclick = onclick;
  byId("rows").onkeydown = event => {
    const slide = event.target.closest("tr").slide;
    const by = { ArrowDown: 1, ArrowUp: -1, Enter: 0, " ": 0 }[event.key];
    if (by === undefined) return;
    event.preventDefault();
    if (event.key === " ") mark([slide], !marked.has(slide));
    choose(matches[matches.indexOf(slide) + by]);
    document.activeElement.scrollIntoView({ block: "nearest", inline: "start" });
  };
  showTotals();
  showTroubles();
  showFlags();
  startMarks();
  byId("table").onscroll = onresize = blankCovered;
  drawDots();
  restore();
  onhashchange = onpageshow = restore;
}
