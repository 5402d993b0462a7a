// Choosing a group. The address holds the whole state, and the controls are always set from it.
const byId = (id) => document.getElementById(id);
const idOf = (group) => `${group.step}-${group.group}`;
const withoutSpaces = (text) => text.toLowerCase().replace(/\s+/g, ""); // a search box drops or changes line breaks
const defaults = { run: runs[0].name, filter: runs[0].groups.some((group) => group.mixed) ? "mixed" : "all", from: "", to: "", search: "", beside: "", group: "" };
let state, run, matches, current;
let lastControl = null; // typing or dragging in one control makes one entry in the history

function addressOf(changes) {
  const entries = Object.entries({ ...state, ...changes });
  return `#${new URLSearchParams(entries.filter(([key, value]) => value !== defaults[key] || key === "run"))}`;
}

function matching({ filter, from, to } = state) {
  const wanted = withoutSpaces(state.search);
  const contains = (group) => {
    group.texts ??= [group.prompt, group.gold, group.source, ...group.completion, ...(group.episodes ?? []).flat().map((turn) => turn[0])].map((text) => withoutSpaces(text ?? ""));
    return group.texts.some((text) => text.includes(wanted));
  };
  const isInSteps = (group) => group.step >= Number(from) && (to === "" || group.step <= Number(to));
  return run.groups.filter((group) => (filter === "all" || group[filter]) && isInSteps(group) && contains(group));
}

function nearest(groups, group) {
  const distance = (other) => Math.abs(other.step - group.step) + (other.group === group.group ? 0 : 0.5);
  return groups.reduce((best, other) => (best && distance(best) <= distance(other) ? best : other), undefined);
}

const withSamePrompt = (inRun, group) => inRun.groups.filter((other) => other.promptId === group.promptId);
const isBefore = (a, b) => (a.step - b.step || a.group - b.group) < 0;
const neighbours = () => (current ? [matches.findLast((group) => isBefore(group, current)), matches.find((group) => isBefore(current, group))] : []);

function status() {
  const place = matches.indexOf(current);
  const words = [];
  if (state.group && (!current || idOf(current) !== state.group)) words.push("The page does not hold the group in this address.");
  if (!run.total) words.push("This run saved no rollouts.");
  else if (!current) words.push("No group matches.");
  else if (place < 0) words.push(`Step ${current.step}, group ${current.group}, which is not among the ${matches.length} that match.`);
  else words.push(`${place + 1} of ${matches.length}: step ${current.step}, group ${current.group}.`);
  if (run.groups.length < run.total) words.push(`The page holds a sample of ${run.groups.length} of the run's ${run.total} groups.`);
  return words.join(" ");
}

function addPanel(parent, ofRun) {
  const panel = add(parent, "div", "", "panel");
  const visits = withSamePrompt(ofRun, current);
  const group = ofRun === run ? current : nearest(visits, current);
  add(panel, "h3", group ? `${ofRun.name}, step ${group.step}` : ofRun.name);
  if (!group) return add(panel, "p", "The page holds no group of this run with this prompt.");
  const links = add(panel, "p", "This prompt at step", "visits");
  for (const visit of visits) {
    const link = add(links, "a", visit.step);
    link.href = addressOf({ run: ofRun.name, group: idOf(visit) });
    if (visit === group) link.setAttribute("aria-current", "true");
  }
  addGroupTable(panel, group);
}

function render() {
  run = runs.find(({ name }) => name === state.run) ?? runs[0];
  state.run = run.name;
  if (![...byId("filter").options].some((option) => option.value === state.filter)) state.filter = defaults.filter;
  for (const id of ["run", "filter", "from", "to", "search"]) if (byId(id).value !== state[id]) byId(id).value = state[id];
  byId("beside").checked = Boolean(state.beside);
  matches = matching();
  current = run.groups.find((group) => idOf(group) === state.group) ?? matches[0];
  byId("position").max = Math.max(matches.length - 1, 0);
  byId("position").value = current ? matches.filter((group) => isBefore(group, current)).length : 0;
  ["previous", "next"].forEach((id, side) => (byId(id).disabled = !neighbours()[side]));
  byId("status").textContent = status();
  const unfiltered = { filter: "all", from: "", to: "" };
  const hidden = state.search ? matching(unfiltered).length - matches.length : 0;
  if (hidden) {
    byId("status").append(` The filter or the steps hide ${hidden} that ${hidden > 1 ? "contain" : "contains"} this text.`);
    add(byId("status"), "a", "Show them").href = addressOf({ ...unfiltered, group: "" });
  }
  byId("group").replaceChildren();
  if (!current) return;
  add(byId("status"), "a", "Link to this group").href = addressOf({ group: idOf(current) });
  add(byId("group"), "pre", current.prompt);
  if (current.gold !== null) add(byId("group"), "p", `Gold: ${current.gold}`, "text");
  if (current.source !== null) add(byId("group"), "p", `Source: ${current.source}`, "text");
  const panels = add(byId("group"), "div", "", "panels");
  for (const shown of state.beside ? runs : [run]) addPanel(panels, shown);
}

function go(changes, control = null) {
  Object.assign(state, changes);
  render();
  history[control && control === lastControl ? "replaceState" : "pushState"](null, "", addressOf({}));
  lastControl = control;
}

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  state = Object.fromEntries(Object.entries(defaults).map(([key, value]) => [key, given.get(key) ?? value]));
  lastControl = null;
  render();
}

for (const { name } of runs) add(byId("run"), "option", name).value = name;
byId("beside").parentElement.hidden = runs.length < 2;
byId("controls").addEventListener("submit", (event) => event.preventDefault());
byId("run").addEventListener("input", ({ target }) => {
  const other = runs[target.selectedIndex];
  const kept = current && (nearest(withSamePrompt(other, current), current) ?? nearest(other.groups, current));
  go({ run: other.name, group: kept ? idOf(kept) : "" });
});
for (const id of ["filter", "from", "to", "search"]) {
  byId(id).addEventListener("input", ({ target }) => {
    state[id] = target.value;
    go({ group: matching().includes(current) ? idOf(current) : "" }, id === "filter" ? null : id);
  });
}
byId("beside").addEventListener("input", ({ target }) => go({ beside: target.checked ? "1" : "" }));
byId("position").addEventListener("input", ({ target }) => go({ group: idOf(matches[target.valueAsNumber]) }, "position"));
// Browsers drop changes of the address that come too fast, as in a long drag.
byId("position").addEventListener("change", () => setTimeout(() => history.replaceState(null, "", addressOf({}))));
["previous", "next"].forEach((id, side) => byId(id).addEventListener("click", () => go({ group: idOf(neighbours()[side]) })));
// A link in the list of contents names a section, and leaves the chosen group as it is.
const namesGroup = () => location.hash.includes("=");
addEventListener("hashchange", () => (namesGroup() || !location.hash) && readAddress());
addEventListener("pageshow", readAddress);
readAddress();
if (namesGroup()) byId("browser").scrollIntoView();
