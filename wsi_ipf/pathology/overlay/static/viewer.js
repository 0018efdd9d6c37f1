"use strict";
// The list of slides, and which of them is on show.
const SETTLE_MS = 250, QUICK_WRITES = 10;
let everySlide, wanted, wantedPlace, wantedOutline, settling, recentWrites = 0;

const isScored = (listed) => "number" in listed;

async function open(listed, place, outlined) {
  // The maps are cleared first, so that one case's slide never stands under another's name.
  clearMaps();
  [wanted, wantedPlace, wantedOutline] = [listed, place, outlined];
  element("message").textContent = listed?.reason ?? "";
  showControls();
  showClass();
  if (!listed || !isScored(listed)) return;
  const answer = await patiently(ofThisRun(`slides/${listed.number}`), () => wanted === listed && !slide);
  if (!answer) return;
  const described = answer.ok ? JSON.parse(answer.text) : { problem: answer.text };
  element("message").textContent = described.problem ?? "";
  if (!answer.ok) return;
  drawSlide(listed.number, described, wantedPlace);
  kind.opened();
  kind.outline(wantedOutline);
}

// Show what the address names: the first case if it names none, and no case if it names an unknown one.
function followAddress() {
  const asked = readAddress(), fits = (listed) => ["case", "name"].every((key) => [null, listed[key]].includes(asked[key]));
  const listed = slidesByCase().flat().find(fits);
  if (listed && listed === wanted && slide) {
    showControls();
    showClass();
    wantedOutline = asked.outlined;
    kind.outline(wantedOutline);
    return goTo(asked.place);
  }
  open(listed, asked.place, asked.outlined);
  if (listed) return writeAddress();
  const names = [asked.case !== null && `case ${asked.case}`, asked.name !== null && `slide ${asked.name}`];
  element("message").textContent = `These results have no ${names.filter(Boolean).join(" with ")}. Choose one from the list.`;
}

function writeAddress() {
  if (wanted) history.replaceState(null, "", addressOf(wanted, slide ? currentPlace() : wantedPlace, wantedOutline));
}

// Browsers refuse a page that changes its address as often as a drag or a held key would.
function writeAddressSparingly() {
  clearTimeout(settling);
  if (recentWrites++ < QUICK_WRITES) writeAddress();
  settling = setTimeout(() => {
    if (recentWrites > QUICK_WRITES) writeAddress();
    recentWrites = 0;
  }, SETTLE_MS);
}

function choose(listed) {
  writeAddress(); // so that the browser's Back button returns to this view
  if (listed !== wanted) history.pushState(null, "", addressOf(listed));
  open(listed);
  writeAddress();
}

function showControls() {
  element("plain").hidden = !element("side-by-side").checked;
  fitMapsToPage();
  kind.showControls();
  showOpacity();
}

function showClass() {
  element("heading").textContent = kind.heading();
  listSlides();
  showHeader();
  kind.opened();
  redrawScores();
  showReadouts();
}

function showHeader() {
  const { case: id, name, verdict = "", wrong, caveat = "" } = wanted ?? {};
  const scored = wanted && isScored(wanted), scores = scored ? kind.title(wanted) : ": not scored";
  element("title").textContent = wanted ? `Case ${id}, slide ${name}${scores}` : "";
  Object.assign(element("call"), { textContent: verdict, className: wrong ? "wrong" : "" });
  element("model").textContent = scored ? [run.model, wanted.detail].filter(Boolean).join(" ") : "";
  element("caveat").textContent = caveat;
  document.title = wanted ? `Case ${id} - wsi-ipf` : "wsi-ipf";
}

// Return each case's slides, in the order of the list. The cases without a score come last.
function slidesByCase() {
  const cases = new Map();
  for (const listed of [...everySlide.filter(isScored).sort(kind.order), ...run.left_out]) {
    cases.set(listed.case, [...(cases.get(listed.case) ?? []), listed]);
  }
  return [...cases.values()];
}

function listSlides() {
  const hadFocus = element("cases").contains(document.activeElement);
  element("cases").replaceChildren(...slidesByCase().flatMap((slides) => slides.map((listed) => listItem(listed, slides.length > 1))));
  const current = document.querySelector("[aria-current]");
  current?.scrollIntoView({ block: "nearest" });
  if (hadFocus) current?.focus();
}

function listItem(listed, hasOthers) {
  const summary = isScored(listed) ? kind.summary(listed, hasOthers) : { figure: "not scored" };
  const item = make("li"), button = make("button", "", { onclick: () => choose(listed) }), swatch = make("i"), text = make("span");
  const call = [listed.call && `called ${listed.call}`, listed.label && `labelled ${listed.label}`];
  const names = make("b", `${listed.case} `, { title: `Case ${listed.case}, slide ${listed.name}` });
  names.append(make("small", listed.name === listed.case ? "" : listed.name));
  text.append(names, ...[call, [summary.note, listed.shortfall]].map((parts) => make("small", parts.filter(Boolean).join(", "))));
  swatch.style.background = summary.swatch;
  button.append(swatch, text, `${listed.caveat ? "⚠ " : ""}${summary.figure}`);
  if (listed.wrong) button.append(make("strong", "✗", { className: "wrong", title: "Wrong call" }));
  if (listed === wanted) button.setAttribute("aria-current", "true");
  item.append(button);
  return item;
}

function connectControls() {
  document.addEventListener("input", ({ target }) => {
    const seen = slide && currentPlace();
    showControls();
    if (target.id === "class") {
      wantedOutline = undefined; // another class ranks the patches otherwise
      showClass();
    } else if (target.id === "side-by-side") seen && goTo({ ...seen, zoom: seen.zoom + (target.checked ? -0.75 : 0.75) });
    else if (target.id !== "opacity" && target.id !== "map") redrawScores();
  });
  document.addEventListener("change", writeAddressSparingly);
  document.addEventListener("keydown", ({ key, target, ctrlKey, metaKey, altKey }) => {
    if (key.toLowerCase() === "m" && !target.options && !(ctrlKey || metaKey || altKey)) element("map").click();
  });
  element("controls").onsubmit = (event) => event.preventDefault();
  element("whole").onclick = () => slide && goTo();
  element("actual").onclick = () => slide && mapped.setZoom(0, AT_ONCE);
  for (const map of maps) map.on("moveend", writeAddressSparingly);
  addEventListener("popstate", followAddress);
}

async function start() {
  run = JSON.parse((await patiently("cases")).text);
  kind = run.findings ? findingMaps : probabilityMaps;
  everySlide = [...run.slides.map((listed, number) => ({ ...listed, number })), ...run.left_out];
  element("marks").append(...run.marks.map((text) => make("p", text)));
  element("pages").append(...Object.entries(run.pages).map(([text, href]) => make("a", text, { href })));
  kind.prepare();
  connectMaps();
  connectControls();
  followAddress();
  watchForRerun();
}

start();
