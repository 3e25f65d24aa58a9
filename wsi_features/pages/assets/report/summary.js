// The report's totals, and its lists of what needs attention.

function showTotals() {
  const count = state => slides.filter(slide => slide.state === state).length;
  const given = listed.filter(column => column.is_flagged || (column.is_site && column.is_open));
  const totals = [
    ["slides", slides.length],
    ["done", count("done")],
    ["empty", count("empty")],
    ["failed", count("failed")],
    ["pending", count("pending") + count("running")],
    ["flagged", slides.filter(slide => slide.flags.length).length],
    ["patches", slides.reduce((sum, slide) => sum + slide.patches, 0)],
  ];
  byId("totals").append(
    ...totals.map(([name, value]) =>
      element(
        "div",
        { className: "total" },
        element("b", { className: value && name !== "patches" ? name : "" }, shown(value)),
        name,
      ),
    ),
  );
  byId("batches").hidden = !given.length;
  byId("batches").append(
    ...given.map(column =>
      element(
        "p",
        {},
        `${column.verdict} `,
        meaning(column),
        element(
          "button",
          {
            className: "link",
            onclick: () => {
              colourBy(column);
              byId("means").scrollIntoView();
            },
          },
          "Show the plot",
        ),
      ),
    ),
  );
}

function meaning(column) {
  if (!column.is_flagged) return "";
  if (column.is_site) return "That may be a batch effect, which a model could learn in place of the disease. ";
  return "Unless that is the biology you study, it may be a batch effect. ";
}

// A button for each kind of flag leads to its slides.
function showFlags() {
  const counts = new Map();
  for (const [kind] of slides.flatMap(slide => slide.flags)) counts.set(kind, (counts.get(kind) ?? 0) + 1);
  byId("flags").hidden = !counts.size;
  for (const [kind, count] of counts) {
    const onclick = () => {
      byId("search").value = "";
      Object.assign(view, { flag: view.flag === kind ? null : kind, page: 0, picture: "tiled" });
      filter();
      show();
      if (view.flag) byId("table").scrollIntoView({ block: "nearest" });
    };
    byId("kinds").append(element("button", { value: kind, onclick }, `${kind} (${shown(count)})`));
  }
}

function showTroubles() {
  const groups = new Map();
  for (const slide of slides.filter(slide => slide.remedy || slide.state === "failed")) {
    const key = `${slide.cause ?? slide.reason}\n${slide.remedy}`;
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(slide);
  }
  for (const group of [...groups.values()].sort((a, b) => b.length - a.length)) {
    const [first] = group;
    const isAlike = group.every(slide => slide.reason === first.reason);
    const lines = group
      .slice(0, LISTED_TROUBLES)
      .map(slide =>
        element(
          "p",
          {},
          element("button", { className: "link", onclick: () => reveal(slide) }, slide.id),
          `: ${slide.reason}`,
        ),
      );
    if (group.length > lines.length)
      lines.push(element("p", {}, `and ${shown(group.length - lines.length)} more, in the table`));
    const title = element("b", {}, group.length > 1 ? `${shown(group.length)} slides` : first.id);
    byId("troubles").append(
      element(
        "details",
        {},
        element("summary", {}, title, `: ${isAlike ? first.reason : first.cause}`),
        element("div", {}, ...lines),
      ),
      element("p", { className: "remedy" }, first.remedy && `Remedy: ${first.remedy}`),
    );
    byId("troubles").hidden = false;
  }
  byId("troubles").append(
    element("p", { className: "quiet" }, "Files and folders are shown as …, and wsi-features status names them."),
  );
}
