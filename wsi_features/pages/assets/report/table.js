// The report's table of slides.

function filter() {
  const isFound = searchFor(byId("search").value);
  const onlyFlagged = byId("flagged").checked;
  const column = columns[view.sort];
  matches = slides.filter(slide => {
    slide.text ??= folded([...columns.map(each => each.of(slide)), slide.file, slide.reason, slide.remedy].join("\n"));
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
        ...columns.map(each =>
          element("td", { className: each.number ? "number" : (each.style?.(slide) ?? "") }, shown(each.of(slide))),
        ),
      ),
    ),
  );
  if (hadFocus) byId("rows").querySelector("[tabindex='0']")?.focus({ preventScroll: true });
  byId("count").textContent = matches.length
    ? `${shown(first + 1)} to ${shown(first + page.length)} of ${shown(matches.length)}`
    : "No slide matches.";
  byId("previous").disabled = !view.page;
  byId("next").disabled = first + PAGE_ROWS >= matches.length;
}
