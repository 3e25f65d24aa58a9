// The slides that the reader has marked, and the line that excludes them.

const marked = new Set();

function mark(some, isMarked) {
  for (const slide of some) marked[isMarked ? "add" : "delete"](slide);
  show();
}

function markBox(slide) {
  return element("input", {
    type: "checkbox",
    checked: marked.has(slide),
    tabIndex: -1,
    ariaLabel: `Mark ${slide.id}`,
    onclick: event => mark([slide], event.target.checked),
  });
}

// The page holds no path. While it lies where it was written, its own address gives the folder.
function outputFolder() {
  const parts = location.pathname.split("/").slice(0, -data.folder.depth);
  if (location.protocol !== "file:" || location.host) return data.folder.name;
  try {
    const names = parts.map(decodeURIComponent);
    return names.at(-1) === data.folder.name ? names.join("/").replace(/^\/(?=[A-Za-z]:)/, "") : data.folder.name;
  } catch {
    return data.folder.name; // the path is not UTF-8
  }
}

function excludeLine() {
  const names = [byId("folder").value, ...slides.filter(slide => marked.has(slide)).map(slide => slide.id)];
  const reason = `--reason=${shellWord(byId("reason").value.trim() || byId("reason").placeholder)}`;
  const words = names.map(shellWord);
  const isLikeAnOption = names.some(name => name.startsWith("-"));
  return ["wsi-features exclude", ...(isLikeAnOption ? [reason, "--", ...words] : [...words, reason])].join(" ");
}

function showMarks() {
  byId("marks").hidden = !marked.size;
  byId("marked").textContent = `${shown(marked.size)} marked`;
  byId("exclude").textContent = excludeLine();
  byId("copy-exclude").textContent = "Copy the line";
  byId("mark-all").disabled = !matches.length;
  byId("mark-all").textContent = `Mark all ${shown(matches.length)}`;
  for (const box of [byId("mark"), byId("large-mark")]) {
    box.checked = marked.has(view.chosen);
    box.disabled = !view.chosen;
  }
}

function restoreMarks(saved) {
  const ids = new Set(saved.marked?.split("\n"));
  marked.clear();
  for (const slide of slides.filter(slide => ids.has(slide.id))) marked.add(slide);
  byId("reason").value = saved.reason ?? "";
}

function startMarks() {
  byId("folder").value = outputFolder();
  byId("folder").oninput = byId("reason").oninput = show;
  byId("mark").onchange = byId("large-mark").onchange = event => mark([view.chosen], event.target.checked);
  byId("mark-all").onclick = () => mark(matches, true);
  byId("unmark").onclick = () => mark(slides, false);
}
