"use strict";
// Requests that are retried while the connection is lost. That has its own message, as it says nothing about the slide.
const RETRY_MS = 1000;
const LOST = "The connection to the viewer is lost. Trying again; check that wsi-ipf view, and any SSH tunnel, are still running.";
const RESTARTED = "This address no longer works. If wsi-ipf view was started again, open the new address that it printed.";
const UNREADABLE = 409; // the server's answer when the slide's file is at fault
const REPLACED = 410, WITHDRAWN = 503; // its answers after a rerun, and while a rerun has moved the results aside
const WATCH_MS = 2000;
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const ofThisRun = (route) => `${route}?revision=${run.revision}`;
const failedTiles = new Set();
let checkingTiles = false;

// Fetch a URL until the server answers. Resolve to { ok, text }, or to undefined once isWanted() is false.
async function patiently(url, isWanted = () => true) {
  while (isWanted()) {
    try {
      const response = await fetch(url), text = await response.text();
      if (response.ok || response.status === UNREADABLE) {
        element("connection").textContent = "";
        return isWanted() ? { ok: response.ok, text } : undefined;
      }
      if (response.status === REPLACED) return reload();
      element("connection").textContent = { 404: RESTARTED, [WITHDRAWN]: text }[response.status] ?? LOST;
    } catch {
      element("connection").textContent = LOST;
    }
    await pause(RETRY_MS);
  }
  element("connection").textContent = ""; // no request may be left that would notice the connection's return
}

// Load the page again, at the same address. The promise never resolves, so that nothing more is shown meanwhile.
function reload() {
  writeAddress();
  location.reload();
  return new Promise(() => {});
}

// Keep asking whether these are still the folder's results, so that an open page never shows earlier calls.
async function watchForRerun() {
  for (;;) {
    await pause(WATCH_MS);
    await patiently(ofThisRun("revision"));
  }
}

function watchTiles(layer) {
  return layer.on("tileerror", ({ tile }) => {
    failedTiles.add(tile);
    checkTiles();
  });
}

function forgetFailedTiles() {
  failedTiles.clear();
}

// Fetch each failed tile again, as an image does not say why it failed. The loop also meets tiles that fail meanwhile.
async function checkTiles() {
  if (checkingTiles) return;
  checkingTiles = true;
  for (const tile of failedTiles) {
    const url = tile.getAttribute("src"), answer = tile.isConnected && (await patiently(url, () => failedTiles.has(tile)));
    failedTiles.delete(tile);
    if (answer?.ok && tile.isConnected) tile.src = url;
    else if (answer && !answer.ok) element("message").textContent = `Part of the slide could not be read, and is left blank. ${answer.text}`;
  }
  checkingTiles = false;
}
