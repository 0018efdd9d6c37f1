"use strict";
// Maps of findings. Each of a slide's `patches` is then a run of squares with one finding: [left, top, right, bottom, finding].
const Findings = L.GridLayer.extend({
  createTile({ x: column, y: row, z: zoom }) {
    const canvas = make("canvas", "", { width: TILE, height: TILE }), pen = canvas.getContext("2d");
    const edge = (position, tile) => Math.round(position * 2 ** zoom) - tile * TILE;
    const shown = run.findings.map((_, number) => element(`finding-${number}`).checked);
    for (const [left, top, right, bottom, finding] of slide.patches) {
      const x = edge(left, column), y = edge(top, row), width = edge(right, column) - x, height = edge(bottom, row) - y;
      if (!shown[finding] || x > TILE || y > TILE || x + width < 0 || y + height < 0) continue;
      pen.fillStyle = run.findings[finding].colour;
      pen.fillRect(x, y, width, height);
    }
    return canvas;
  },
});

const findingMaps = {
  Layer: Findings,
  heading: () => "Slides",
  order: () => 0,
  title: () => "",
  summary: () => ({ figure: "" }),
  showControls() {},
  outline() {},

  prepare() {
    for (const id of ["class", "threshold"]) element(id).parentElement.remove();
    for (const unused of document.querySelectorAll(".legend, #highest, #lowest, #jump")) unused.remove();
    run.findings.forEach(({ name, colour }, number) => {
      const label = make("label", "", { className: "finding" }), swatch = make("i");
      const box = make("input", "", { id: `finding-${number}`, type: "checkbox", defaultChecked: true, autocomplete: "off" });
      swatch.style.background = colour;
      label.append(box, swatch, name, make("small"));
      element("readouts").before(label);
    });
  },

  opened() {
    document.querySelectorAll(".finding small").forEach((amount, number) => (amount.textContent = slide?.amounts[number] ?? ""));
  },

  at(x, y) {
    const found = slide.patches.find(([left, top, right, bottom]) => left <= x && x < right && top <= y && y < bottom);
    return found && `Here: ${run.findings[found[4]].name}`;
  },
};
