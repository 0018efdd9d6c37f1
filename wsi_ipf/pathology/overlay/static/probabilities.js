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

// The layer that colours each patch by its score. Where patches overlap, their scores are averaged.
const Heat = L.GridLayer.extend({
  createTile({ x: column, y: row, z: zoom }) {
    const canvas = make("canvas", "", { width: TILE, height: TILE }), scoreAt = 3 + shownClass();
    const total = new Float64Array(TILE * TILE), count = new Uint16Array(TILE * TILE);
    const edge = (position, tile) => Math.max(0, Math.min(TILE, Math.round(position * 2 ** zoom) - tile * TILE));
    const span = TILE / 2 ** zoom, west = column * span, north = row * span;
    for (const patch of slide.patches) {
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
    const image = new ImageData(TILE, TILE), least = element("threshold").valueAsNumber;
    count.forEach((patches, at) => {
      if (patches && total[at] / patches >= least) {
        image.data.set(colour(total[at] / patches), 4 * at);
        image.data[4 * at + 3] = 255;
      }
    });
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  },
});

// Outline the next patch from the "highest" or the "lowest" score, and move to it.
function jump(which) {
  if (!slide) return;
  const rank = visited[which]++ % ranked.length, patch = ranked.at(which === "highest" ? rank : -1 - rank);
  const [x, y, size] = patch, bounds = L.latLngBounds([y, x], [y + size, x + size]);
  outlines.forEach((outline) => outline.remove());
  outlines = maps.map((map) => L.rectangle(bounds, { color: "#000", fill: false, weight: 3 }).addTo(map));
  mapped.fitBounds(bounds.pad(0.25), AT_ONCE);
  element("jump").value = `Outlined: number ${rank + 1} of ${ranked.length} from the ${which}, ${figure(scoreOf(patch), 3)}, at x ${x}, y ${y}`;
}

// The behaviour that is particular to maps of probabilities. findingMaps, in findings.js, has the same members.
const probabilityMaps = {
  Layer: Heat,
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
    ranked = slide?.patches.slice(0, slide.evaluated).sort((first, second) => scoreOf(second) - scoreOf(first));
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
    const under = slide.patches.filter(([left, top, size]) => left <= x && x < left + size && top <= y && y < top + size);
    const mean = under.reduce((sum, patch) => sum + scoreOf(patch), 0) / under.length;
    const several = under.length > 1 ? ` (mean of ${under.length} patches)` : "";
    return under.length && `Probability of ${element("class").value} here: ${figure(mean, 3)}${several}`;
  },
};
