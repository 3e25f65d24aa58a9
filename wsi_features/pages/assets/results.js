// The results page: a picture opens larger, with the command that shows it in the viewer.

// The page holds no path, so that it can be sent on. A folder is found from where the page lies now.
function folderArgument(relative) {
  let path = relative;
  if (location.protocol === "file:") {
    const address = new URL(relative.split("/").map(encodeURIComponent).join("/"), location.href);
    path = decodeURIComponent(address.pathname).replace(/^\/(?=[A-Z]:)/i, "");
  }
  return shellWord(path);
}

function showCommand(features, at) {
  const folder = features ? folderArgument(features) : "FEATURES";
  byId("command").textContent = `wsi-features view ${folder} --model=${folderArgument(".")} ${at}`;
  byId("command").nextElementSibling.textContent = "Copy the command";
  const notes = [];
  if (!features) notes.push("Put the folder of the features in place of FEATURES.");
  if (location.protocol !== "file:") notes.push("Run it in this page's folder.");
  byId("command-note").textContent = notes.join(" ");
}

function enlarge(button) {
  const slide = button.closest("[data-slide]");
  const picture = button.querySelector("img");
  byId("large-name").textContent = `${slide.dataset.slide}: ${picture.alt}`;
  byId("large-words").textContent = slide.dataset.words;
  byId("large").src = picture.src;
  byId("large").alt = picture.alt;
  byId("large-legend").replaceChildren(button.parentElement.querySelector(".legend")?.cloneNode(true) ?? "");
  showCommand(slide.dataset.features, button.dataset.at);
  byId("dialog").showModal();
}

function unfold(isOpen) {
  for (const part of document.querySelectorAll("details")) part.open = isOpen;
  byId("unfold").textContent = isOpen ? "Close all" : "Open all";
}

for (const button of document.querySelectorAll("[data-slide] button")) button.onclick = () => enlarge(button);
byId("close").onclick = () => byId("dialog").close();
byId("unfold").onclick = ({ target }) => unfold(target.textContent === "Open all");
onbeforeprint = () => unfold(true);
