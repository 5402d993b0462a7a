// One group as a table, with the reason for its advantages. A run's text reaches the page through textContent only.
const sum = (values) => values.reduce((total, value) => total + value, 0);
const areClose = (a, b) => a.every((value, i) => Math.abs(value - b[i]) < 1e-4);

function add(parent, tag, text = "", className = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  element.className = className;
  return element;
}

function heading(column, numbers) {
  return column === "advantage" && numbers.has("plain_advantage") ? "shaped advantage" : column.replace("rewards/", "").replaceAll("_", " ");
}

// With the fewest decimals that keep a column's different values apart.
function formatted(values) {
  const texts = (digits) => values.map((value) => (value === null ? "" : value.toFixed(digits)));
  const digits = [2, 3, 4, 5, 6, 7].find((count) => new Set(texts(count)).size === new Set(texts(8)).size);
  return texts(digits ?? 8);
}

function meanAndSpread(values, weights) {
  const mean = sum(values.map((value, i) => value * weights[i])) / sum(weights);
  return [mean, Math.sqrt(sum(values.map((value, i) => (value - mean) ** 2 * weights[i])) / sum(weights))];
}

function explanation(group, numbers) {
  const [reward, shaped, plain, advantage] = ["reward", "shaped_reward", "plain_advantage", "advantage"].map((name) => numbers.get(name));
  const weights = numbers.get("weight");
  if (!plain) return `This is another trainer's log, and it ${advantage ? "gives these" : "holds no"} advantages.`;
  const reasons = [];
  if (group.untrained.length) reasons.push(`${group.untrained.length} of these rollouts were left out of the loss.`);
  if (reward && shaped && !areClose(reward, shaped)) {
    reasons.push("Shaping changed the rewards, and the advantages come from the shaped rewards.");
  }
  if (group.alpha !== null && weights && shaped) {
    const [mean, spread] = meanAndSpread(shaped, weights);
    const [evenMean] = meanAndSpread(shaped, weights.map((weight) => Number(weight !== null)));
    const scale = group.isScaled ? `, against a weighted spread of ${spread.toFixed(2)}` : "";
    const population = group.isScaled ? " By default it then differs from GRPO only in dividing by the population's standard deviation." : "";
    reasons.push(
      group.alpha
        ? `At α = ${group.alpha.toFixed(2)}, EARS's weights move the mean reward from ${evenMean.toFixed(2)} to ${mean.toFixed(2)}. It measures each reward from that mean${scale}.`
        : `At α = 0, EARS weights all rollouts alike.${population}`,
    );
  }
  const byTurn = group.episodes?.some((turns, rollout) => turns.some((turn) => turn[3] !== null && !areClose([turn[3]], [advantage[rollout]])));
  if (byTurn) reasons.push("Each turn was trained on with the advantage beside it, and not with its rollout's.");
  if (group.tokenMethod) {
    const change = group.tokenMethod === true ? "A per-token method may then have changed" : `${group.tokenMethod} then changed`;
    reasons.push(`${change} each token's advantage during the update, which the log does not hold.`);
  }
  if (plain && advantage && areClose(plain, advantage) && !byTurn && !group.tokenMethod) reasons.push("The advantages are GRPO's.");
  return reasons.join(" ") || "The run's method computed other advantages than GRPO's from these rewards.";
}

// Each clause is read off this rollout's numbers, since VANE's settings and other methods can each turn a sign.
function noveltyNote(numbers, rollout) {
  const [reward, novelty, shaped, advantage] = ["reward", "novelty", "shaped_reward", "advantage"].map((name) => numbers.get(name)?.[rollout] ?? null);
  if (novelty === null || shaped === null) return "";
  const signOf = (value) => (Math.abs(value) < 1e-5 ? 0 : Math.sign(value));
  const scored = numbers.get("reward").filter((value) => value !== null);
  const mean = sum(scored) / scored.length;
  const [side, change] = [signOf(reward - mean), signOf(shaped - reward)];
  const words = [`Its reward of ${reward.toFixed(2)} is ${["below", "at", "above"][side + 1]} the group's mean of ${mean.toFixed(2)}.`];
  if (change && change === side * signOf(novelty)) {
    words.push(`There VANE ${side > 0 ? "adds" : "subtracts"} a multiple of the novelty, which is ${novelty > 0 ? "positive" : "negative"} here.`);
  }
  words.push(change ? `Shaping ${change > 0 ? "raised" : "lowered"} it to ${shaped.toFixed(2)}.` : "Shaping left it as it was.");
  words.push(["It was trained against.", "It got no advantage.", "It was reinforced."][signOf(advantage) + 1]);
  return words.join(" ");
}

function shownColumns(numbers) {
  const columns = [...numbers.keys()].filter((name) => name !== "correct");
  const functions = columns.filter((name) => name.startsWith("rewards/"));
  const repeats = ["shaped_reward", ...(functions.length === 1 ? functions : [])];
  return columns.filter((name) => !(repeats.includes(name) && numbers.has("reward") && areClose(numbers.get(name), numbers.get("reward"))));
}

function verdict(group, numbers, rollout) {
  const words = [{ 0: "wrong", 1: "right" }[numbers.get("correct")?.[rollout]]];
  if (group.misordered?.includes(rollout)) words.push(rollout === group.misordered[0] ? "above a right one" : "below a wrong one");
  if (group.untrained.includes(rollout)) words.push("not trained on");
  return words.filter(Boolean).join(", ");
}

function addEpisode(parent, turns) {
  const episode = add(parent, "div", "", "episode");
  turns.forEach(([observation, text, reward, advantage], number) => {
    if (observation) add(episode, "div", observation, "text observation");
    if (text === null) return;
    const sign = Math.abs(advantage) > 1e-6 ? (advantage > 0 ? "above" : "below") : "";
    add(episode, "div", `Turn ${number + 1}: reward ${reward.toFixed(2)}, advantage ${advantage.toFixed(2)}`, `turn ${sign}`);
    add(episode, "div", text, "text");
  });
}

function addGroupTable(parent, group) {
  const numbers = new Map(group.numbers);
  const columns = shownColumns(numbers);
  if (columns.length > 9) parent.style.maxWidth = "860px"; // at this width, page.css shows each rollout as a card
  add(parent, "p", explanation(group, numbers), "why");
  for (const [judge, text] of group.explanations) add(parent, "p", `${judge}: ${text}`, "text judgement");
  const table = add(parent, "table", "", "rollouts");
  const header = add(table, "tr", "", "header");
  for (const title of ["completion", "answer", ...columns.map((name) => heading(name, numbers))]) add(header, "th", title);
  const texts = columns.map((name) => (name === "uncertainty_rank" ? numbers.get(name).map((rank) => rank ?? "") : formatted(numbers.get(name))));
  group.completion.forEach((completion, rollout) => {
    const row = add(table, "tr", "", group.misordered?.includes(rollout) ? "misordered" : "");
    const written = add(row, "td", "", "completion");
    if (group.episodes) addEpisode(written, group.episodes[rollout]);
    else add(written, "div", completion, "text");
    if (numbers.has("novelty")) add(written, "div", noveltyNote(numbers, rollout), "note");
    const answer = add(row, "td", "", "answer");
    answer.dataset.label = "answer";
    add(answer, "div", group.answer[rollout] ?? "(none)", "text");
    add(answer, "span", verdict(group, numbers, rollout), "verdict");
    columns.forEach((name, column) => {
      const cell = add(row, "td", texts[column][rollout]);
      const value = numbers.get(name)[rollout];
      cell.dataset.label = heading(name, numbers);
      if (name.endsWith("advantage") && Math.abs(value) > 1e-6) cell.classList.add(value > 0 ? "above" : "below");
      if (name === "advantage" && group.flipped?.includes(rollout)) cell.classList.add("flipped");
    });
  });
}
