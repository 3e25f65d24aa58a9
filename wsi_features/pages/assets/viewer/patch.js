// The patch that was clicked: its own values, and the patches that are most like it.

async function findSimilar(id, x, y, jumped = null) {
  const search = ++state.search;
  const place = { x: Math.max(0, Math.floor(x)), y: Math.max(0, Math.floor(y)) };
  byId("searched").textContent = "Searching the cohort…";
  byId("values").replaceChildren();
  byId("similar").replaceChildren();
  try {
    const { patch, values } = await ask("values", id, place);
    if (search !== state.search) return;
    Object.assign(state, { patch, jumped });
    byId("values").replaceChildren(...definitions([["Patch", placeOf(patch)], ...values]));
    draw();
    if (isShown()) remember();
    const { found } = await ask("similar", id, byId("others").checked ? { ...place, others: 1 } : place);
    if (search !== state.search) return;
    byId("searched").textContent = "The most similar come first, with their cosines. Click one to go there.";
    byId("similar").replaceChildren(...[patch, ...found].map(patchButton));
  } catch (error) {
    if (search !== state.search) return;
    state.patch = null;
    byId("searched").textContent = error.message;
  }
  draw();
  if (isShown()) remember();
}

function placeOf({ slide_id, x, y }) {
  return `${slide_id} at (${x}, ${y})`;
}

function around({ x, y, side }) {
  return [x + side / 2, y + side / 2, 5 * side];
}

function patchButton(patch) {
  const { slide_id, x, y, side } = patch;
  function onclick() {
    state.jumped = patch === state.patch ? null : patch;
    if (slide_id === state.slide?.id) lookAt(around(patch));
    else open(slides[numbers.get(slide_id)], around(patch));
    draw();
    remember();
  }
  const picture = element("img", { src: address("patch", slide_id, { x, y, side }), alt: placeOf(patch) });
  const cosine = element("b", {}, patch.similarity?.toFixed(3) ?? "chosen");
  return element("button", { title: placeOf(patch), onclick }, picture, cosine, element("br", {}), slide_id);
}

function searchAgain() {
  if (state.patch) findSimilar(state.patch.slide_id, state.patch.x, state.patch.y, state.jumped);
}
