"use strict";
// Ids and labels reach a page only as text nodes.
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const shown = value => typeof value === "number" ? value.toLocaleString("en", {maximumFractionDigits: 4}) : value ?? "";
const folded = text => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const HEAT = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"];

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const swatch = colour => element("i", {style: `background: ${colour}`});
const ramp = (low, high) => [low, element("i", {className: "ramp", style: `background: linear-gradient(90deg, ${HEAT})`}), high];

// A word such as x.svs or scans/x.svs also finds the slide whose id is x.
function searchFor(query) {
  const words = folded(query).split(/\s+/).filter(Boolean);
  const asId = word => word.split(/[\\/]/).pop().replace(/(\.ome)?\.[a-z]\w{1,6}$/, "");
  return (id, text) => words.every(word => text.includes(word) || asId(word) === folded(id));
}

// The view lives after the # of the address, so that Back, a reload and a link all keep it.
const readAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
function writeAddress(values) {
  const kept = Object.entries(values).filter(([, value]) => value !== "" && value != null && value !== false);
  history.replaceState(null, "", `#${new URLSearchParams(kept)}`);
}
