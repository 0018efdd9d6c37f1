"use strict";
// Maps of probabilities. A slide's patches are [x, y, size, and a probability for each class].
const colour = (probability) => run.colours[Math.round(probability * 255)];
const shownClass = () => element("class").selectedIndex;
const scoreOf = (patch) => patch[3 + shownClass()];
const caseScore = (listed) => listed.of_case[shownClass()];
const slideScore = (listed) => listed.of_slide[shownClass()];
// Format a score. Rounding must not lift a score to the threshold that it missed.
const figure = (score, digits) => (score < run.threshold ? Math.min(score, run.threshold - 10 ** -digits) : score).toFixed(digits);
let ranked, visited, outlines = [];

// Return a promise of a slide's map, which the server sends deflated. 0 is unscored, and 1 to 65535 are 0 to 1.
function decodeMap({ raster }) {
  if (!raster) return Promise.resolve();
  const inflate = async () => {
    const bytes = Uint8Array.from(atob(raster.deflated), (letter) => letter.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    raster.levels = new Uint16Array(await new Response(stream).arrayBuffer());
    showReadouts();
  };
  return (raster.decoded ??= inflate());
}

// Return the shown class's probability at a point of the slide, or NaN off the map.
function mapValue({ levels, width, height, downsample }, channel, x, y) {
  const column = Math.floor(x / downsample), row = Math.floor(y / downsample);
  if (!levels || column < 0 || row < 0 || column >= width || row >= height) return NaN;
  return ((levels[(channel * height + row) * width + column] || NaN) - 1) / 65534;
}

function scoresFromMap(raster, { x: column, y: row, z: zoom }) {
  const scores = new Float64Array(TILE * TILE), channel = shownClass(), scale = 2 ** -zoom;
  const centre = (pixel, tile) => (tile * TILE + pixel + 0.5) * scale;
  return scores.map((_, at) => mapValue(raster, channel, centre(at % TILE, column), centre(Math.floor(at / TILE), row)));
}

// The results of earlier versions have only patches. Where those overlap, their scores are averaged.
function scoresFromPatches(patches, { x: column, y: row, z: zoom }) {
  const total = new Float64Array(TILE * TILE), count = new Uint16Array(TILE * TILE), scoreAt = 3 + shownClass();
  const edge = (position, tile) => Math.max(0, Math.min(TILE, Math.round(position * 2 ** zoom) - tile * TILE));
  const span = TILE / 2 ** zoom, west = column * span, north = row * span;
  for (const patch of patches) {
    const x = patch[0], y = patch[1], size = patch[2];
    if (x > west + span || y > north + span || x + size < west || y + size < north) continue;
    const left = edge(x, column), right = edge(x + size, column), bottom = edge(y + size, row);
    for (let line = edge(y, row); left < right && line < bottom; line++) {
      for (let at = line * TILE + left; at < line * TILE + right; at++) {
        total[at] += patch[scoreAt];
        count[at]++;
      }
    }
  }
  return total.map((sum, at) => sum / count[at]);
}

// The layer that colours the slide by its scores.
const Heat = L.GridLayer.extend({
  createTile(tile, done) {
    const canvas = make("canvas", "", { width: TILE, height: TILE }), { raster, patches } = slide;
    decodeMap(slide).then(() => {
      this.paint(canvas, raster ? scoresFromMap(raster, tile) : scoresFromPatches(patches, tile));
      done(null, canvas);
    });
    return canvas;
  },

  paint(canvas, scores) {
    const image = new ImageData(TILE, TILE), least = element("threshold").valueAsNumber;
    scores.forEach((score, at) => {
      if (score >= least && least < 1) { // a score reaches 1 only by rounding
        image.data.set(colour(score), 4 * at);
        image.data[4 * at + 3] = 255;
      }
    });
    canvas.getContext("2d").putImageData(image, 0, 0);
  },
});

// Outline the patch that a text such as "highest-3" names, and return its bounds. Any other text outlines none.
function outlinePatch(outlined) {
  const [, which, number] = /^(highest|lowest)-([1-9]\d*)$/.exec(outlined) ?? [];
  const patch = which && ranked.at(which === "highest" ? number - 1 : -number);
  if (!patch) return;
  const [x, y, size] = patch, bounds = L.latLngBounds([y, x], [y + size, x + size]);
  visited[which] = Number(number);
  outlines.forEach((outline) => outline.remove());
  outlines = maps.map((map) => L.rectangle(bounds, { color: "#000", fill: false, weight: 3, className: "outlined" }).addTo(map));
  element("jump").value = `Outlined: number ${number} of ${ranked.length} from the ${which}, ${figure(scoreOf(patch), 3)}, at x ${x}, y ${y}`;
  return bounds;
}

// Outline the next patch from the "highest" or the "lowest" score, and move to it.
function jump(which) {
  if (!slide) return;
  wantedOutline = `${which}-${(visited[which] % ranked.length) + 1}`;
  mapped.fitBounds(outlinePatch(wantedOutline).pad(0.25), AT_ONCE);
  writeAddressSparingly();
}

// The behaviour that is particular to maps of probabilities. findingMaps, in findings.js, has the same members.
const probabilityMaps = {
  Layer: Heat,
  outline: outlinePatch,
  heading: () => `Cases by probability of ${element("class").value}`,
  order: (first, second) => caseScore(second) - caseScore(first) || first.case.localeCompare(second.case),

  title(listed) {
    const of = run.classes.length > 1 ? ` of ${element("class").value}` : "";
    return `: slide probability ${figure(slideScore(listed), 3)}, case probability ${figure(caseScore(listed), 3)}${of}`;
  },

  summary(listed, hasOthers) {
    const note = hasOthers && `this slide ${figure(slideScore(listed), 2)}`;
    return { swatch: `rgb(${colour(caseScore(listed))})`, figure: figure(caseScore(listed), 2), note };
  },

  prepare() {
    element("class").append(...run.classes.map((name) => make("option", name, { value: name })));
    element("class").parentElement.hidden = run.classes.length === 1;
    for (const which of ["highest", "lowest"]) element(which).onclick = () => jump(which);
  },

  // Rank the patches again, after a change of slide or class.
  opened() {
    const glass = new Set(slide?.mostly_glass);
    ranked = slide?.patches.filter((_, at) => at < slide.evaluated && !glass.has(at)).sort((first, second) => scoreOf(second) - scoreOf(first));
    visited = { highest: 0, lowest: 0 };
    outlines.forEach((outline) => outline.remove());
    element("jump").value = "";
  },

  showControls() {
    const least = element("threshold").valueAsNumber;
    element("threshold-value").value = least.toFixed(2);
    const shown = run.colours.flatMap((rgb, step) => [...rgb, step / 255 >= least ? 255 : 0]);
    element("legend").getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(shown), 256), 0, 0);
  },

  at(x, y) {
    if (slide.raster) {
      const score = mapValue(slide.raster, shownClass(), x, y);
      return score >= 0 && `Probability of ${element("class").value} here: ${figure(score, 3)}`;
    }
    const under = slide.patches.filter(([left, top, size]) => left <= x && x < left + size && top <= y && y < top + size);
    const mean = under.reduce((sum, patch) => sum + scoreOf(patch), 0) / under.length;
    const several = under.length > 1 ? ` (mean of ${under.length} patches)` : "";
    return under.length && `Probability of ${element("class").value} here: ${figure(mean, 3)}${several}`;
  },
};
