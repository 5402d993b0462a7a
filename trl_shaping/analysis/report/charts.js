// The curves. Okabe and Ito's colours stay apart for colour-blind readers.
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#444444"];
const DASHES = [["solid", "solid"], ["dash", "dashed"], ["dot", "dotted"]]; // Plotly's name, and CSS's
const colourOf = (number) => COLOURS[number % COLOURS.length];
const dashOf = (number) => DASHES[Math.floor(number / COLOURS.length) % DASHES.length];
const asPlotlyText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;"); // it reads some HTML

for (const legend of document.querySelectorAll(".legend")) {
  [...legend.children].forEach((item, i) => item.style.setProperty("--line", `3px ${dashOf(i)[1]} ${colourOf(i)}`));
}
for (const chart of charts) {
  const traces = chart.lines.flatMap(({ x, y, band }, number) => [
    ...(band ?? []).map((edge, isUpper) => ({
      ...{ x, y: edge, mode: "lines", line: { width: 0 }, hoverinfo: "skip" },
      ...(isUpper && { fill: "tonexty", fillcolor: `${colourOf(number)}22` }),
    })),
    {
      ...{ x, y, name: asPlotlyText(settings[number]) },
      mode: x.length < 10 ? "lines+markers" : "lines",
      line: { color: colourOf(number), dash: dashOf(number)[0] },
    },
  ]);
  const axis = { fixedrange: true, automargin: true, gridcolor: "#e6e9ef", zeroline: false }; // a swipe scrolls the page
  const layout = {
    xaxis: { ...axis, title: { text: chart.axis, standoff: 4 }, hoverformat: ".0f" },
    yaxis: { ...axis, hoverformat: ".4~g", ...(chart.isLog && { type: "log", exponentformat: "e" }) },
    margin: { l: 44, r: 10, t: 6, b: 42 },
    font: { size: 13, family: "system-ui, sans-serif" },
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
    dragmode: false,
    showlegend: false,
  };
  Plotly.newPlot(`chart-${chart.id}`, traces, layout, { responsive: true, displayModeBar: false });
}
