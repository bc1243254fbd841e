// Draws one layer of the sample. Users' text only ever becomes text nodes.
const {words, passages, layers} = JSON.parse(document.getElementById("sample").textContent);
const picker = document.getElementById("layer");
let pickedExpert = null;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Steps of the golden angle keep any few experts apart in hue.
const colour = expert => `background: hsl(${(expert * 137.508) % 360} 72% ${[83, 74, 90][expert % 3]}%)`;
const visible = word => word.replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll(" ", "·");
const row = (...cells) => element("tr", {}, ...cells.map(cell => element("td", {}, ...[cell].flat())));

function expertButton(expert) {
  const onclick = () => {
    pickedExpert = pickedExpert === expert ? null : expert;
    drawText(layers[picker.value]);
  };
  return element("button", {style: colour(expert), onclick}, expert);
}

function drawText(layer) {
  let position = 0;
  const token = word => {
    const experts = layer.choices[position++].filter(expert => expert >= 0);
    const shown = pickedExpert === null ? experts[0] : experts.find(expert => expert === pickedExpert);
    const style = shown === undefined ? "" : colour(shown);
    return element("span", {style, title: `experts ${experts.join(", ")}`}, words[word]);
  };
  document.getElementById("passages").replaceChildren(...passages.flatMap(({domain, words, starts}) => [
    element("h3", {}, domain),
    element("div", {className: "passage"}, ...words.flatMap(
      (word, index) => starts.includes(index) ? [element("hr", {}), token(word)] : [token(word)])),
  ]));
  document.getElementById("legend").textContent = pickedExpert === null
    ? "Each token has the colour of its heaviest expert. Point at it to see them all, or press an expert's number."
    : `The tokens of expert ${pickedExpert}. Press its number again to see all.`;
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
      : element("i", {}, layer.counts[expert] ? "none stands out" : "unused"),
  )));
  document.getElementById("pairs").replaceChildren(...layer.pairs.map(([first, second, tokens, lift]) =>
    row([expertButton(first), " ", expertButton(second)], tokens.toLocaleString("en"), `${lift.toFixed(1)}×`)));
  document.getElementById("no-pairs").hidden = layer.pairs.length > 0;
  pickedExpert = null;
  drawText(layer);
}

picker.addEventListener("change", drawLayer);
drawLayer();
