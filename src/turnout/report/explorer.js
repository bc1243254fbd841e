// Draws one layer of the sample. Users' text only ever becomes text nodes.
const {words, passages, layers} = JSON.parse(document.getElementById("sample").textContent);
const picker = document.getElementById("layer");
let pickedExpert = null, pickedToken = null;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Steps of the golden angle keep any few experts apart in hue.
const colour = expert => `--hue: ${(expert * 137.508) % 360}; --shift: ${[0, -7, 5][expert % 3]}%`;
const visible = word => word.replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll(" ", "·");
const isShared = (layer, expert) => layer.counts[expert] >= 0.9 * layer.tokens;
const row = (...cells) => element("tr", {}, ...cells.map(cell => element("td", {}, ...[cell].flat())));

function expertButton(expert) {
  const onclick = () => {
    pickedExpert = pickedExpert === expert ? null : expert;
    drawText(layers[picker.value]);
    drawChoice();
  };
  return element("button", {style: colour(expert), value: expert, onclick}, expert);
}

// Shows which token and which expert are picked.
function drawChoice() {
  const tokens = [...document.querySelectorAll(".passage span")];
  tokens.forEach((span, position) => span.ariaCurrent = position === pickedToken ? "true" : null);
  const layer = layers[picker.value], legend = [];
  if (pickedToken !== null) {
    const experts = layer.choices[pickedToken].filter(expert => expert >= 0);
    const word = element("code", {}, visible(tokens[pickedToken].textContent));
    legend.push(word, experts.length ? "went to, heaviest first: " : "got no expert.", ...experts.map(expertButton), " ");
  }
  if (pickedExpert !== null) {
    legend.push(`Only the tokens of expert ${pickedExpert} are coloured. Press its number again to see all.`);
  } else if (pickedToken === null) {
    const hasShared = layer.counts.some((_, expert) => isShared(layer, expert));
    legend.push(`Each token has the colour of its heaviest expert${hasShared ? " that not all tokens take" : ""}. `
      + "Press a token to see all its experts, or an expert's number to see its tokens.");
  }
  document.getElementById("legend").replaceChildren(...legend);
  for (const button of document.querySelectorAll("button")) {
    button.ariaPressed = button.value === String(pickedExpert);
  }
}

function withoutTypicalTokens(layer, expert) {
  const share = layer.counts[expert] / layer.tokens;
  if (!share) return "unused";
  if (!isShared(layer, expert)) return "none stands out";
  return share === 1 ? "takes every token" : `takes ${Math.floor(100 * share)}% of all tokens`;
}

function drawText(layer) {
  const scrolled = [...document.querySelectorAll(".passage")].map(passage => passage.scrollTop);
  let position = 0;
  const token = word => {
    const at = position++, experts = layer.choices[at].filter(expert => expert >= 0);
    const onclick = () => {
      pickedToken = pickedToken === at ? null : at;
      drawChoice();
    };
    const shown = pickedExpert === null
      ? experts.find(expert => !isShared(layer, expert)) ?? experts[0]
      : experts.find(expert => expert === pickedExpert);
    const style = shown === undefined ? "" : colour(shown);
    return element("span", {style, onclick, title: `experts ${experts.join(", ")}`}, words[word]);
  };
  document.getElementById("passages").replaceChildren(...passages.flatMap(({domain, words, starts}) => [
    element("h3", {}, domain),
    element("div", {className: "passage"}, ...words.flatMap(
      (word, index) => starts.includes(index) ? [element("hr", {}), token(word)] : [token(word)])),
  ]));
  document.querySelectorAll(".passage").forEach((passage, index) => passage.scrollTop = scrolled[index] ?? 0);
}

function drawLayer() {
  const layer = layers[picker.value];
  const mean = layer.counts.reduce((sum, count) => sum + count) / layer.counts.length || 1;
  const busiestFirst = [...layer.counts.keys()].sort((a, b) => layer.counts[b] - layer.counts[a]);
  document.getElementById("typical").replaceChildren(...busiestFirst.map(expert => row(
    expertButton(expert),
    `${(layer.counts[expert] / mean).toFixed(2)}×`,
    layer.typical[expert].length
      ? layer.typical[expert].map(word => element("code", {}, visible(words[word])))
      : element("i", {}, withoutTypicalTokens(layer, expert)),
  )));
  document.getElementById("pairs").replaceChildren(...layer.pairs.map(([first, second, tokens, lift]) =>
    row([expertButton(first), " ", expertButton(second)], tokens.toLocaleString("en"), `${lift.toFixed(1)}×`)));
  document.getElementById("no-pairs").hidden = layer.pairs.length > 0;
  pickedExpert = null;
  drawText(layer);
  drawChoice();
}

picker.addEventListener("change", drawLayer);
drawLayer();
