// Fits the tables to the screen, and draws the charts.

function fit(table) {
  table.classList.remove("stacked");
  if (table.parentElement.scrollWidth <= table.parentElement.clientWidth) return;
  const [header, ...rows] = table.rows;
  for (const cell of rows.flatMap(row => [...row.cells])) {
    cell.dataset.label = header.cells[cell.cellIndex].textContent;
  }
  table.classList.add("stacked");
}

const fitTables = () => document.querySelectorAll(".scroll > table").forEach(fit);
addEventListener("resize", fitTables);
addEventListener("toggle", fitTables, true);
fitTables();

// Thins out the labels that a narrow chart has no room for.
function declutter(data, {xaxis}, width) {
  if (width >= 480) return;
  for (const trace of data) delete trace.texttemplate;
  if (xaxis.dtick === 1) delete xaxis.dtick;
  if (!xaxis.ticktext) return;
  const stride = Math.ceil(xaxis.ticktext.length / 12);
  for (const key of ["tickvals", "ticktext"]) xaxis[key] = xaxis[key].filter((_, at) => at % stride === 0);
}

// Plotly takes a drag for a zoom, but under a finger it must scroll the page.
const dragmode = matchMedia("(any-pointer: coarse)").matches ? false : "zoom";
// The first charts appear at once. The page can be used while the others are drawn.
for (const [number, chart] of document.querySelectorAll(".chart").entries()) {
  if (number >= 4) await new Promise(resolve => setTimeout(resolve));
  const {data, layout} = JSON.parse(chart.firstChild.textContent);
  declutter(data, layout, chart.clientWidth);
  chart.replaceChildren();
  Plotly.newPlot(chart, data, {...layout, dragmode}, {displayModeBar: false, responsive: true});
}
