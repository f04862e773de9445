// Names and reasons are user text: they reach the document only through `textContent` and `Option`.
const PAGE_SIZE = 50;
const getElement = id => document.getElementById(id);
const state = {page: 0, sortColumn: null, sortSign: 1, selected: null, rows: []};

// Image name -> Map of neighbor name -> inlier count.
const neighbors = new Map(data.names.map(name => [name, new Map()]));
for (const [index0, index1, count] of data.edges) {
  neighbors.get(data.names[index0]).set(data.names[index1], count);
  neighbors.get(data.names[index1]).set(data.names[index0], count);
}

const viewer = new Viewer(getElement("viewer"), data.scenes[0]);
getElement("model").append(...data.scenes.map(scene => new Option(`${scene.name} (${scene.cameras.length})`)));
getElement("model").hidden = data.scenes.length < 2;
getElement("model").onchange = event => viewer.setScene(data.scenes[event.target.selectedIndex]);

function selectImage(name, reveal) {
  state.selected = viewer.selected = name;
  viewer.neighbors = [...neighbors.get(name)?.keys() ?? []];
  const sceneIndex = data.scenes.findIndex(scene => scene.cameras.some(camera => camera.name === name));
  if (sceneIndex >= 0 && !viewer.cameras.has(name)) {
    getElement("model").selectedIndex = sceneIndex;
    viewer.setScene(data.scenes[sceneIndex]);
  }
  const rowIndex = reveal ? state.rows.findIndex(row => row.name === name) : -1;
  if (rowIndex >= 0) state.page = Math.floor(rowIndex / PAGE_SIZE);
  viewer.draw();
  drawGraph();
  drawTable();
}
viewer.onselect = name => selectImage(name, true);

// The match graph as an adjacency matrix, which stays legible at any number of images.
const graph = getElement("graph"), graphHelp = getElement("graph-caption").textContent;
const graphRows = data.rows.map(row => row.name), graphColumns = data.names.slice(data.first_graph_column);
const columnIndices = new Map(graphColumns.map((name, index) => [name, index]));
const maxInlierCount = data.edges.reduce((maximum, edge) => Math.max(maximum, edge[2]), 1);

function drawGraph() {
  const context = graph.getContext("2d");
  const cellWidth = graph.width / Math.max(graphColumns.length, 1), cellHeight = graph.height / graphRows.length;
  const fillRow = (row, color) => {
    context.fillStyle = color;
    context.fillRect(0, row * cellHeight, graph.width, Math.max(cellHeight, 1));
  };
  context.clearRect(0, 0, graph.width, graph.height);
  data.rows.forEach((row, index) => row.failed && fillRow(index, "#fbd9d5"));
  if (graphRows.includes(state.selected)) fillRow(graphRows.indexOf(state.selected), Viewer.COLORS.selected);
  graphRows.forEach((name, row) => {
    for (const [neighbor, count] of neighbors.get(name)) {
      context.fillStyle = `hsl(215 75% ${Math.round(82 - 60 * Math.sqrt(count / maxInlierCount))}%)`;
      const x = columnIndices.get(neighbor) * cellWidth;
      context.fillRect(x, row * cellHeight, Math.max(cellWidth, 1.5), Math.max(cellHeight, 1.5));
    }
  });
}

function getPairAt(event) {
  const getName = (names, fraction) => names[Math.max(0, Math.min(names.length - 1, Math.floor(fraction * names.length)))];
  return [getName(graphRows, event.offsetY / graph.clientHeight), getName(graphColumns, event.offsetX / graph.clientWidth)];
}
graph.onpointermove = event => {
  const [name0, name1] = getPairAt(event), count = neighbors.get(name0).get(name1) ?? 0;
  if (name1 !== undefined) getElement("graph-caption").textContent = `${name0} and ${name1}: ${count} inliers`;
};
graph.onpointerleave = () => { getElement("graph-caption").textContent = graphHelp; };
graph.onclick = event => selectImage(getPairAt(event)[0], true);

// The table holds one page of rows at a time. A row's cells start with its name, status and reason.
function filterRows() {
  const text = getElement("search").value.toLowerCase(), status = getElement("status").value;
  const {compare} = new Intl.Collator(undefined, {numeric: true}), {sortColumn, sortSign} = state;
  const compareCells = (a, b) => typeof (a ?? b) === "string" ? compare(a ?? "", b ?? "") : (a ?? -1) - (b ?? -1);
  state.rows = data.rows
    .filter(row => (!status || row.cells[1] === status) && `${row.name}\n${row.cells[2] ?? ""}`.toLowerCase().includes(text))
    .sort((a, b) => sortColumn === null ? b.failed - a.failed : sortSign * compareCells(a.cells[sortColumn], b.cells[sortColumn]));
  state.page = 0;
  drawTable();
}

function drawTable() {
  const body = getElement("images").tBodies[0], start = state.page * PAGE_SIZE;
  const rows = state.rows.slice(start, start + PAGE_SIZE);
  body.replaceChildren();
  for (const row of rows) {
    const element = body.insertRow(), thumbnailCell = element.insertCell();
    element.classList.toggle("failed", row.failed);
    element.classList.toggle("selected", row.name === state.selected);
    element.onclick = () => selectImage(row.name, false);
    if (row.thumbnail) thumbnailCell.append(Object.assign(new Image(), {src: row.thumbnail, alt: ""}));
    for (const value of row.cells) {
      const isFraction = typeof value === "number" && !Number.isInteger(value);
      element.insertCell().textContent = isFraction ? value.toFixed(value < 0.1 ? 4 : 2) : value ?? "";
    }
  }
  getElement("range").textContent = rows.length ? `${start + 1} to ${start + rows.length} of ${state.rows.length}` : "No rows";
  getElement("previous").disabled = !state.page;
  getElement("next").disabled = start + PAGE_SIZE >= state.rows.length;
}

const header = getElement("images").tHead.rows[0];
header.append(document.createElement("th"));
data.columns.forEach((label, column) => {
  const cell = header.appendChild(document.createElement("th"));
  const button = cell.appendChild(Object.assign(document.createElement("button"), {textContent: label}));
  button.onclick = () => {
    Object.assign(state, {sortSign: state.sortColumn === column ? -state.sortSign : 1, sortColumn: column});
    for (const other of header.cells) other.removeAttribute("aria-sort");
    cell.setAttribute("aria-sort", state.sortSign > 0 ? "ascending" : "descending");
    filterRows();
  };
});

const statusCounts = new Map();
for (const row of data.rows) statusCounts.set(row.cells[1], (statusCounts.get(row.cells[1]) ?? 0) + 1);
getElement("status").append(
  new Option(`all (${data.rows.length})`, ""),
  ...[...statusCounts].map(([status, count]) => new Option(`${status} (${count})`, status)),
);
getElement("search").oninput = getElement("status").onchange = filterRows;
getElement("previous").onclick = () => { state.page--; drawTable(); };
getElement("next").onclick = () => { state.page++; drawTable(); };
drawGraph();
filterRows();
