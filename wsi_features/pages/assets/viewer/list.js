// The list of slides, with its search and its order.

const LISTED = 200;
const STATES = ["failed", "running", "pending", "empty", "done"];
let matches = slides;

// A number that a program wrote with all its digits is rounded. Shorter ones may be ids, and stay.
function readable(cell) {
  return /^-?\d+\.\d{7,}$/.test(cell) ? String(Number(Number(cell).toPrecision(cell.indexOf(".") + 4))) : cell;
}

function titlesOf(part) {
  return [...new Set(slides.flatMap(slide => Object.keys(slide[part])))];
}

// Each order has a slide's key, which is null where it has none, and the words to show under its name.
const orders = [
  { title: "The list's order", key: slide => numbers.get(slide.id), words: () => "" },
  { title: "State", key: slide => STATES.indexOf(slide.state), words: () => "" },
  ...titlesOf("errors").map(title => ({
    title: `Error of ${title}`,
    key: slide => (own(slide.errors, title) === null ? null : -slide.errors[title]),
    words: slide => (own(slide.errors, title) === null ? "" : `off by ${slide.errors[title].toPrecision(3)}`),
  })),
  ...titlesOf("columns").map(title => ({
    title,
    key: slide => own(slide.columns, title) || null,
    words: slide => readable(own(slide.columns, title) ?? ""),
  })),
];

function compare(first, second) {
  if (first === null || second === null) return (first === null) - (second === null);
  const difference = first - second;
  return Number.isNaN(difference) ? collator.compare(first, second) : difference;
}

function statusOf(slide) {
  return [slide.state === "done" ? "" : slide.state, slide.is_missed ? "missed" : ""].filter(Boolean);
}

function arrange() {
  const query = byId("search").value;
  const isFound = searchFor(query);
  const { key } = orders[byId("order").value];
  const isNamed = slide => folded(slide.id).includes(folded(query.trim()));
  matches = slides.filter(slide => {
    slide.text ??= folded([slide.state, ...statusOf(slide), ...Object.values(slide.columns)].join("\n"));
    return isFound(slide.id, slide.text);
  });
  matches.sort((a, b) => isNamed(b) - isNamed(a) || compare(key(a), key(b)));
  showList();
}

async function loadStates() {
  const states = await ask("states").catch(() => ({}));
  for (const slide of slides) Object.assign(slide, { state: own(states, slide.id), text: null });
  arrange();
}

function listButton(slide, isCurrent) {
  const remarks = [...statusOf(slide), orders[byId("order").value].words(slide)].filter(Boolean);
  const properties = { ariaPressed: slide === state.slide, tabIndex: isCurrent ? 0 : -1, onclick: () => open(slide) };
  const button = element("button", properties, slide.id);
  button.dataset.remark = remarks.join(", ");
  return button;
}

function showList() {
  const list = byId("list");
  const index = matches.indexOf(state.slide);
  const first = Math.max(0, Math.min(index - LISTED / 2, matches.length - LISTED));
  const listed = matches.slice(first, first + LISTED);
  const hadFocus = list.contains(document.activeElement);
  list.replaceChildren(...listed.map((slide, place) => listButton(slide, place === Math.max(0, index - first))));
  const current = list.querySelector("[tabindex='0']");
  if (current) list.scrollTop = current.offsetTop - list.offsetTop - list.clientHeight / 2;
  if (hadFocus) current?.focus({ preventScroll: true });
  byId("count").textContent =
    listed.length < matches.length
      ? `${LISTED} of ${shown(matches.length)} are listed; search for others.`
      : `${shown(matches.length)} of ${shown(slides.length)}`;
  byId("before").disabled = !neighbour(-1);
  byId("after").disabled = !neighbour(1);
}

// A search for one slide has done its job once that slide is open, so from there the steps go through all slides.
function neighbour(by) {
  const { key } = orders[byId("order").value];
  const isSpent = matches.every(slide => slide === state.slide);
  const among = isSpent ? slides.toSorted((a, b) => compare(key(a), key(b))) : matches;
  return among[among.indexOf(state.slide) + by];
}

function step(by) {
  const slide = neighbour(by);
  if (slide && !matches.includes(slide)) {
    byId("search").value = "";
    arrange();
  }
  open(slide);
}
