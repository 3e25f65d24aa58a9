// The chosen slide's picture, beside the table or enlarged.

// The slide's picture with a layer on it, as large as fits that width and height.
function stack(slide, name, width, height) {
  const layer = slide[name];
  const [across, down] = slide.extent ?? [4, 3];
  const percent = (part, whole) => `${(100 * part) / whole}%`;
  const node = element("div", {
    className: "stack",
    style: `aspect-ratio: ${across} / ${down}; width: min(${width}, ${height} * ${across / down})`,
  });
  const filter = name === "features" ? "grayscale(1)" : "none";
  if (slide.thumbnail)
    node.append(
      element("img", {
        src: slide.thumbnail,
        alt: slide.id,
        style: `object-fit: ${slide.extent ? "fill" : "contain"}; filter: ${filter}`,
      }),
    );
  if (layer) {
    const [x, y, w, h] = layer.box;
    const place = `left: ${percent(x, across)}; top: ${percent(y, down)}; width: ${percent(w, across)}; height: ${percent(h, down)}`;
    node.append(
      element("img", {
        src: layer.image,
        alt: VIEWS[name][0],
        className: "layer",
        style: `${place}; opacity: ${slide.thumbnail ? VIEWS[name][1] : 1}`,
      }),
    );
  }
  return node;
}

function patchCount(slide) {
  if (!data.choice) return `${shown(slide.patches)} patches`;
  return `${shown(slide.patches)} of its ${shown(slide.stored)} patches lie ${data.choice}`;
}

function caption(slide, name) {
  if (name !== "tiled") return VIEWS[name][2];
  const green = data.choice
    ? `Green squares are the patches ${data.choice}. Red ones could not be read.`
    : VIEWS[name][2];
  const grey = slide.uncounted ? " Grey ones were tiled, but are not counted here." : "";
  return `${green}${grey} Tissue that keeps its own colour has no patch.`;
}

function showDetail() {
  const slide = view.chosen;
  byId("name").textContent = byId("large-name").textContent = slide?.id ?? "No slide matches";
  byId("before").disabled = byId("large-before").disabled = !neighbour(-1);
  byId("after").disabled = byId("large-after").disabled = !neighbour(1);
  byId("labels").replaceChildren(
    ...definitions(slide ? listed.slice(1).map(column => [column.title, column.of(slide)]) : []),
  );
  byId("about").replaceChildren(
    ...(!slide
      ? []
      : [
          element(
            "p",
            { className: slide.state },
            slide.state === "done" ? patchCount(slide) : `${slide.state}: ${slide.reason}`,
          ),
          element("p", { className: "remedy" }, slide.remedy && `Remedy: ${slide.remedy}`),
          ...slide.flags.map(flag => element("p", { className: "flagged" }, flag[1])),
        ]),
  );
  const offered = Object.keys(VIEWS).filter(name => slide?.[name === "slide" ? "thumbnail" : name]);
  const name = offered.includes(view.picture) ? view.picture : offered[0];
  for (const button of document.querySelectorAll("[data-view]")) {
    button.hidden = !offered.includes(button.dataset.view);
    button.ariaPressed = button.dataset.view === name;
  }
  byId("enlarge").hidden = !name;
  const remark = slide?.is_drawn_on
    ? " The slide was not read, so this is tiling's own picture, whose green line is the tissue's outline."
    : "";
  byId("picture").replaceChildren(
    ...(!name
      ? []
      : [
          Object.assign(stack(slide, name, "100%", innerWidth > 900 ? "68vh" : "32vh"), { onclick: enlarge }),
          element("figcaption", {}, caption(slide, name) + remark),
        ]),
  );
  if (byId("dialog").open) {
    byId("large").replaceChildren(
      name ? stack(slide, name, `${100 * view.zoom}%`, `${82 * view.zoom}vh`) : "This slide has no picture.",
    );
  }
}

function enlarge() {
  byId("dialog").showModal();
  zoom(0);
}

function zoom(factor) {
  const box = byId("large");
  const centre = [
    (box.scrollLeft + box.clientWidth / 2) / box.scrollWidth,
    (box.scrollTop + box.clientHeight / 2) / box.scrollHeight,
  ];
  view.zoom = Math.min(8, Math.max(1, view.zoom * factor));
  showDetail();
  box.scrollTo(centre[0] * box.scrollWidth - box.clientWidth / 2, centre[1] * box.scrollHeight - box.clientHeight / 2);
}
