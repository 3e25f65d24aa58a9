"use strict";
// What all pages share. Ids and labels reach a page only as text nodes.

const HEAT = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"];
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data")?.textContent ?? "{}");
const collator = new Intl.Collator("en", { numeric: true });
const folded = text => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const own = (object, key) => (Object.hasOwn(object, key) ? object[key] : null);

function shown(value) {
  return typeof value === "number" ? value.toLocaleString("en", { maximumFractionDigits: 4 }) : (value ?? "");
}

// Quote a word of a command, so that the shell takes it as it is.
function shellWord(text) {
  return /^[\w@%+:,./-][\w@%+=:,./-]*$/.test(text) ? text : `'${text.replaceAll("'", `'"'"'`)}'`;
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function swatch(colour) {
  return element("i", { style: `background: ${colour}` });
}

function ramp(low, high, colours = HEAT) {
  return [low, element("i", { className: "ramp", style: `background: linear-gradient(90deg, ${colours})` }), high];
}

function definitions(pairs) {
  return pairs.flatMap(([title, value]) => [element("dt", {}, title), element("dd", {}, value)]);
}

// Make a test of a slide's id and its other text. A word such as scans/x.svs also finds the slide whose id is x.
function searchFor(query) {
  const words = folded(query).split(/\s+/).filter(Boolean);
  const asId = word =>
    word
      .split(/[\\/]/)
      .pop()
      .replace(/(\.ome)?\.[a-z]\w{1,6}$/, "");
  // Digits must not match in the middle of another number.
  const patterns = words.map(
    word => new RegExp((/^\d/.test(word) ? "(?<![\\d.])" : "") + word.replace(/[^\p{L}\d]/gu, "\\$&")),
  );
  return (id, text) =>
    words.every((word, index) => folded(id).includes(word) || patterns[index].test(text) || asId(word) === folded(id));
}

// The view lives after the # of the address, so that Back, a reload and a link all keep it.
function readAddress() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

function writeAddress(values, { isNewEntry = false } = {}) {
  const kept = Object.entries(values).filter(([, value]) => value !== "" && value != null && value !== false);
  const address = `#${new URLSearchParams(kept)}`;
  if (isNewEntry) history.pushState(null, "", address);
  else history.replaceState(null, "", address);
}

// A button of the class "copy" copies the element before it.
document.addEventListener("click", ({ target }) => {
  if (!target.matches("button.copy")) return;
  getSelection().selectAllChildren(target.previousElementSibling);
  target.textContent = document.execCommand("copy") ? "Copied" : "It is selected; now press Ctrl+C";
});
