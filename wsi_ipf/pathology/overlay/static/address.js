"use strict";
// The address holds the case, the slide, the place, the outlined patch and the controls, so reloading or sending it shows the same.
const controls = () => [...document.querySelectorAll("input, select")];
const isBox = (control) => control.type === "checkbox";
const valueOf = (control) => (isBox(control) ? (control.checked ? "on" : "off") : control.value);

function defaultOf(control) {
  if (isBox(control)) return control.defaultChecked ? "on" : "off";
  return control.options ? control.options[0].value : control.defaultValue;
}

function addressOf(listed, place, outlined) {
  const changed = controls().filter((control) => valueOf(control) !== defaultOf(control));
  const set = Object.fromEntries(changed.map((control) => [control.id, valueOf(control)]));
  return `#${new URLSearchParams({ case: listed.case, slide: listed.name, ...place, ...(outlined && { outlined }), ...set })}`;
}

function currentPlace() {
  const { lat, lng } = mapped.getCenter();
  return { x: Math.round(lng), y: Math.round(lat), zoom: mapped.getZoom() };
}

// Set the controls from the address, and return the case, the slide, the place and the outlined patch that it names.
function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const control of controls()) {
    const value = given.get(control.id) ?? defaultOf(control);
    if (isBox(control)) control.checked = value === "on";
    else control.value = value;
    if (control.selectedIndex < 0) control.selectedIndex = 0;
  }
  const [x, y, zoom] = ["x", "y", "zoom"].map((name) => parseFloat(given.get(name)));
  const place = [x, y, zoom].every(Number.isFinite) ? { x, y, zoom } : undefined;
  return { case: given.get("case") || null, name: given.get("slide") || null, place, outlined: given.get("outlined") };
}
