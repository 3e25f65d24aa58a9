// The report's table of slides.

function filter() {
  const isFound = searchFor(byId("search").value);
  const onlyFlagged = byId("flagged").checked;
  const column = columns[view.sort];
  matches = slides.filter(slide => {
    slide.text ??= folded([...columns.map(each => each.of(slide)), slide.reason, slide.remedy].join("\n"));
    if (view.flag && !slide.flags.some(flag => flag[0] === view.flag)) return false;
    return isFound(slide.id, slide.text) && (!onlyFlagged || slide.flags.length || slide.state !== "done");
  });
  const key = column?.number ?? (slide => column.of(slide) || null);
  const order = (a, b) =>
    a === null || b === null
      ? (a === null) - (b === null)
      : view.direction * (column.number ? a - b : collator.compare(a, b));
  if (column) matches.sort((a, b) => order(key(a), key(b)));
  if (!matches.includes(view.chosen)) view.chosen = matches[0] ?? null;
}

function showTable() {
  const first = view.page * PAGE_ROWS;
  const page = matches.slice(first, first + PAGE_ROWS);
  const hadFocus = byId("rows").contains(document.activeElement);
  [...byId("head").children].forEach((cell, index) => {
    cell.ariaSort = index === view.sort ? (view.direction > 0 ? "ascending" : "descending") : null;
    cell.firstChild.textContent =
      columns[index].title + (index === view.sort ? (view.direction > 0 ? " ▲" : " ▼") : "");
  });
  const current = page.includes(view.chosen) ? view.chosen : page[0];
  byId("rows").replaceChildren(
    ...page.map(slide =>
      element(
        "tr",
        {
          className: slide === view.chosen ? "chosen" : "",
          tabIndex: slide === current ? 0 : -1,
          slide,
          onclick: () => choose(slide),
        },
        element("td", { title: slide.id }, markBox(slide), slide.id),
        ...columns.slice(1).map(each => {
          const text = shown(each.of(slide));
          return element("td", { className: each.number ? "number" : (each.style?.(slide) ?? ""), title: text }, text);
        }),
      ),
    ),
  );
  if (hadFocus) byId("rows").querySelector("[tabindex='0']")?.focus({ preventScroll: true });
  byId("count").textContent = matches.length
    ? `${shown(first + 1)} to ${shown(first + page.length)} of ${shown(matches.length)}${view.flag ? `, flagged ${view.flag}` : ""}`
    : "No slide matches.";
  byId("previous").disabled = !view.page;
  byId("next").disabled = first + PAGE_ROWS >= matches.length;
  blankCovered();
}

// A cell whose start has slid under the pinned column would read as another value, so it is blank until it is whole.
function blankCovered() {
  const [pinned, ...others] = [...byId("head").children].map(cell => cell.getBoundingClientRect());
  const PADDING = 10;
  others.forEach((box, index) => {
    const isCovered = box.left + PADDING < pinned.right;
    for (const row of byId("table").querySelectorAll("tr")) row.cells[index + 1].classList.toggle("covered", isCovered);
  });
}
