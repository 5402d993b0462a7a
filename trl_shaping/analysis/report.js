"use strict";
// A run's text reaches the page through textContent only.
const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("data").textContent);
let shown = [];

const currentRun = () => runs[byId("run").selectedIndex];
const value = (rollout, column) => rollout.values[currentRun().columns.indexOf(column)] ?? null;
const isFlipped = (rollout) => value(rollout, "plain_advantage") * value(rollout, "advantage") < 0;
const beats = (a, b, column) => value(a, column) !== null && value(b, column) !== null && value(a, column) > value(b, column);
const somePair = (group, test) => group.rollouts.some((a) => group.rollouts.some((b) => test(a, b)));
const filters = {
  all: () => true,
  mixed: (group) => somePair(group, (a, b) => beats(a, b, "reward")),
  flipped: (group) => group.rollouts.some(isFlipped),
  inverted: (group) => somePair(group, (a, b) => beats(a, b, "reward") && beats(b, a, "advantage")),
};

function add(parent, tag, text = "", className = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  element.className = className;
  return element;
}

function heading(column) {
  return column === "advantage" ? "shaped advantage" : column.replace("rewards/", "").replaceAll("_", " ");
}

function addRollout(table, rollout) {
  const row = add(table, "tr");
  for (const text of [rollout.completion, rollout.answer ?? "(none)"]) add(add(row, "td", "", "text"), "div", text);
  for (const column of currentRun().columns) {
    const number = value(rollout, column);
    const cell = add(row, "td", number === null ? "" : number.toFixed(2));
    if (column.endsWith("advantage") && number) cell.classList.add(number > 0 ? "above" : "below");
    if (column === "advantage" && isFlipped(rollout)) cell.classList.add("flipped");
  }
}

function show() {
  const run = currentRun();
  const position = byId("position").valueAsNumber;
  const group = shown[position];
  const sample = run.groups.length < run.total ? ` The page holds a random ${run.groups.length} of the run's ${run.total} groups.` : "";
  const place = group ? `${position + 1} of ${shown.length}: step ${group.step}, group ${group.group}.` : "No group matches.";
  byId("status").textContent = place + sample;
  byId("previous").disabled = position <= 0;
  byId("next").disabled = position >= shown.length - 1;
  byId("group").replaceChildren();
  if (!group) return;
  add(byId("group"), "pre", group.prompt);
  if (group.gold !== null) add(byId("group"), "p", `Gold: ${group.gold}`);
  const table = add(byId("group"), "table");
  const header = add(table, "tr");
  for (const title of ["completion", "answer", ...run.columns.map(heading)]) add(header, "th", title);
  for (const rollout of group.rollouts) addRollout(table, rollout);
}

function select() {
  const wanted = byId("search").value.toLowerCase();
  const texts = (group) => [group.prompt, ...group.rollouts.map((rollout) => rollout.completion)];
  const contains = (group) => texts(group).some((text) => text.toLowerCase().includes(wanted));
  shown = currentRun().groups.filter(filters[byId("filter").value]).filter(contains);
  byId("position").max = Math.max(shown.length - 1, 0);
  byId("position").value = 0;
  show();
}

for (const run of runs) add(byId("run"), "option", run.name);
for (const id of ["run", "filter", "search"]) byId(id).addEventListener("input", select);
byId("position").addEventListener("input", show);
for (const [id, move] of [["previous", -1], ["next", 1]]) {
  byId(id).addEventListener("click", () => {
    byId("position").stepUp(move);
    show();
  });
}
if (!currentRun().groups.some(filters.mixed)) byId("filter").value = "all";
select();
