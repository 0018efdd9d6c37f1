"use strict";
// The two maps, which move together: the bare slide, and the slide under its scores.
// A position is (y, x) in the slide's full-resolution pixels. Zoom 0 is full resolution, and -r is 2^r times smaller.
const TILE = 256, CLOSEST_ZOOM = 1, AT_ONCE = { animate: false };
const MICRONS_AT_1X = 10; // by the scanners' convention, 0.25 µm a pixel is 40x
const element = (id) => document.getElementById(id);
const make = (tag, text = "", more = {}) => Object.assign(document.createElement(tag), { textContent: text }, more);
const crs = L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) });
const maps = ["plain", "mapped"].map((id) =>
  L.map(id, { crs, attributionControl: false, maxZoom: CLOSEST_ZOOM, zoomSnap: 0.25, fadeAnimation: false, zoomAnimation: false }));
const [plain, mapped] = maps;
let run, kind, slide; // the whole result; probabilityMaps or findingMaps; the slide on show, with its patches
let bleach, colours, pointer; // the layer that greys the stain under the map; the map's layer; the mouse's last position

const wholeSlide = () => [[0, 0], [slide.height, slide.width]];

function clearMaps() {
  for (const map of maps) map.eachLayer((layer) => layer.remove());
  slide = bleach = colours = undefined;
  forgetFailedTiles();
  showReadouts();
}

function drawSlide(number, described, place) {
  slide = described;
  const range = { minZoom: -slide.reductions - 1, maxZoom: CLOSEST_ZOOM, bounds: wholeSlide() };
  for (const map of maps) map.options.minZoom = range.minZoom;
  goTo(place);
  for (const map of maps) {
    const levels = { minNativeZoom: -slide.reductions, maxNativeZoom: -slide.finest, reduction: ({ z }) => -z };
    watchTiles(L.tileLayer(ofThisRun(`slides/${number}/{reduction}/{x}/{y}.jpg`), { ...range, ...levels, zIndex: 1 })).addTo(map);
    const rings = slide.regions.map((ring) => ring.map(([x, y]) => [y, x]));
    if (rings.length) L.polyline(rings, { color: "#000", weight: 1.5 }).addTo(map); // one layer, for there can be thousands
  }
  bleach = new kind.Layer({ ...range, className: "bleach", zIndex: 2 }).addTo(mapped);
  colours = new kind.Layer({ ...range, zIndex: 3 }).addTo(mapped);
  showOpacity();
  showReadouts(); // a map does not move if the last slide had the same size
}

// Move to a place, { x, y, zoom }, or without one show the whole slide.
function goTo(place) {
  fitMapsToPage();
  if (place) mapped.setView([place.y, place.x], place.zoom, { ...AT_ONCE, reset: true });
  else mapped.fitBounds(wholeSlide(), AT_ONCE);
}

function fitMapsToPage() {
  for (const map of maps) map.invalidateSize(AT_ONCE);
}

function showOpacity() {
  const opacity = element("opacity").valueAsNumber, shown = element("map").checked && opacity > 0;
  colours?.setOpacity(shown ? opacity : 0);
  bleach?.setOpacity(shown ? 1 : 0);
  for (const key of document.querySelectorAll("#legend, .finding i")) key.style.opacity = opacity;
}

function redrawScores() {
  for (const layer of [bleach, colours]) layer?.redraw();
}

// The pointer is kept as a point of the screen, as the keyboard moves the slide under it.
function showReadouts() {
  const under = slide && pointer?.map.containerPointToLatLng(pointer.map.mouseEventToContainerPoint(pointer.event));
  element("pointer").value = under ? kind.at(under.lng, under.lat) || "Not scored here" : "";
  element("magnification").value = slide ? magnification() : "";
}

function magnification() {
  const scale = 2 ** mapped.getZoom(), rounded = (value) => Number(value.toPrecision(2));
  if (!slide.mpp) return `${rounded(100 * scale)}% of full resolution`;
  return `Magnification ${rounded((MICRONS_AT_1X * scale) / slide.mpp)}× (${rounded(slide.mpp / scale)} µm a pixel)`;
}

function addScaleBar(map) {
  const bar = make("div", "", { className: "scale" });
  Object.assign(L.control({ position: "bottomleft" }), { onAdd: () => bar }).addTo(map);
  map.on("moveend", () => {
    if (!slide) return;
    const perPixel = (slide.mpp ?? 1) / 2 ** map.getZoom(), decade = 10 ** Math.floor(Math.log10(160 * perPixel));
    const length = [5, 2, 1].map((step) => step * decade).find((found) => found <= 160 * perPixel);
    bar.style.width = `${length / perPixel}px`;
    bar.textContent = !slide.mpp ? `${length} px` : length >= 1000 ? `${length / 1000} mm` : `${length} µm`;
  });
}

function connectMaps() {
  let following = false;
  for (const [leader, follower] of [[plain, mapped], [mapped, plain]]) {
    addScaleBar(leader);
    leader.on("mousemove mouseout", ({ type, originalEvent }) => {
      pointer = type === "mousemove" ? { map: leader, event: originalEvent } : undefined;
      showReadouts();
    });
    leader.on("zoomend viewreset", () => leader.getContainer().classList.toggle("between-levels", leader.getZoom() % 1 !== 0));
    leader.on("move", () => {
      if (following || leader.getContainer().hidden) return;
      following = true;
      follower.setView(leader.getCenter(), leader.getZoom(), AT_ONCE);
      following = false;
      showReadouts();
    });
  }
  new ResizeObserver(fitMapsToPage).observe(element("maps")); // a warning that appears takes room from the maps
}
