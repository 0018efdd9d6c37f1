"use strict";
// The served page of clusters gains a field under each heading. Whatever is typed there is saved to clusters.csv.
const RETRY_MS = 2000;
const make = (tag, text = "", more = {}) => Object.assign(document.createElement(tag), { textContent: text }, more);
const fields = new Map(); // by cluster: its input, and the output that says whether it is saved
const unsaved = new Set();
const suggestions = make("datalist", "", { id: "names" });
let run, saving = false;

function show(cluster, text, className = "note") {
  Object.assign(fields.get(cluster).status, { textContent: text, className });
}

// Offer the names so far, as merging clusters takes the same name.
function suggestNames() {
  const names = new Set([...fields.values()].map(({ input }) => input.value.trim()).filter(Boolean));
  suggestions.replaceChildren(...[...names].sort().map((value) => make("option", "", { value })));
}

// Send the names one at a time, so that the last one typed is the last one written.
async function saveNames() {
  if (saving) return;
  saving = true;
  for (const cluster of unsaved) {
    const { input } = fields.get(cluster), name = input.value;
    try {
      const request = { method: "POST", headers: { "Content-Type": "application/json" }, keepalive: true };
      const response = await fetch("names", { ...request, body: JSON.stringify({ run, cluster, name }) });
      const text = await response.text();
      unsaved.delete(cluster);
      if (input.value !== name) unsaved.add(cluster); // the loop comes to it again
      else if (response.ok) show(cluster, text);
      else show(cluster, `Not saved. ${text}`, "wrong");
    } catch {
      for (const waiting of unsaved) show(waiting, "Not saved yet: the connection to wsi-ipf view is lost. Trying again.", "wrong");
      setTimeout(saveNames, RETRY_MS);
      break;
    }
  }
  saving = false;
}

function addField(heading, names, maxLength) {
  const cluster = Number(heading.id.replace("cluster-", "")), row = make("p"), label = make("label", `Name of cluster ${cluster} `);
  const input = make("input", "", { value: names[cluster] ?? "", maxLength, size: 30, autocomplete: "off" }), status = make("output");
  input.setAttribute("list", suggestions.id);
  input.style.font = "inherit";
  input.onchange = suggestNames;
  input.oninput = () => {
    show(cluster, "Saving.");
    unsaved.add(cluster);
    saveNames();
  };
  fields.set(cluster, { input, status });
  label.append(input);
  row.append(label, " ", status);
  heading.after(row);
}

async function start() {
  const lead = document.querySelector(".lead"), response = await fetch("names");
  if (!response.ok) return Object.assign(lead, { textContent: await response.text(), className: "mark" });
  const table = await response.json();
  run = table.run;
  // The examples and the stamp come in two requests, and a rerun may have ended between them.
  if ((lead.dataset.run ?? run) !== run) return location.reload();
  lead.textContent = "Type each cluster's name under its heading. It is saved to clusters.csv as you type.";
  for (const heading of document.querySelectorAll("h2[id^=cluster-]")) addField(heading, table.names, table.max_length);
  document.body.append(suggestions);
  suggestNames();
  addEventListener("beforeunload", (event) => (unsaved.size || document.querySelector("output.wrong")) && event.preventDefault());
}

start();
