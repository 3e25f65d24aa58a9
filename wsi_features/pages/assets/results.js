// The results page: a miss opens larger, with the command that shows it in the viewer.

function enlarge(button) {
  const slide = button.closest(".miss-slide");
  const picture = button.querySelector("img");
  byId("large-name").textContent = `${slide.dataset.slide}: ${picture.alt}`;
  byId("large-words").textContent = slide.dataset.words;
  byId("large").src = picture.src;
  byId("large").alt = picture.alt;
  byId("large-legend").replaceChildren(button.parentElement.querySelector(".legend")?.cloneNode(true) ?? "");
  byId("command").textContent = button.dataset.command;
  byId("command").nextElementSibling.textContent = "Copy the command";
  byId("dialog").showModal();
}

for (const button of document.querySelectorAll(".miss-slide button")) button.onclick = () => enlarge(button);
byId("close").onclick = () => byId("dialog").close();
onbeforeprint = () => {
  for (const part of document.querySelectorAll("details")) part.open = true;
};
