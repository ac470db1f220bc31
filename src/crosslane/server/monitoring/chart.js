"use strict";

// Charts of the last few minutes, in SVG. They are drawn in pixels, so that text keeps its size.

const MARGIN = { left: 54, right: 4, top: 8, bottom: 20 };
const LONGEST_GAP = 20; // seconds with no point, past which a line is broken

function shape(svg, tag, attributes, text = "") {
  const node = document.createElementNS(svg.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  svg.append(node);
}

// Clears the chart and draws its axes. `ticks` are [height from 0 to 1, label].
// Returns a function from a time and a height to a point of a path.
function frame(svg, { end, span }, ticks) {
  const { width, height } = svg.getBoundingClientRect();
  const [left, right] = [MARGIN.left, width - MARGIN.right];
  const x = (time) => right - ((end - time) / span) * (right - left);
  const y = (share) => MARGIN.top + (1 - share) * (height - MARGIN.top - MARGIN.bottom);
  svg.replaceChildren();
  for (const [share, label] of ticks) {
    shape(svg, "line", { x1: left, x2: right, y1: y(share), y2: y(share) });
    shape(svg, "text", { x: left - 8, y: y(share) + 4, "text-anchor": "end" }, label);
  }
  const step = span > 60 ? 60 : 15;
  for (let ago = 0; ago <= span; ago += step) {
    const label = !ago ? "now" : step < 60 ? `−${ago} s` : `−${ago / 60} min`;
    const anchor = !ago ? "end" : ago === span ? "start" : "middle";
    if (ago % span && (right - left) / (span / step) < 60 && 2 * ago !== span) continue; // no room
    shape(svg, "text", { x: x(end - ago), y: height - 4, "text-anchor": anchor }, label);
  }
  return (time, share) => `${x(time).toFixed(1)},${y(share).toFixed(1)}`;
}

function unbroken(points) {
  const runs = [];
  points.forEach((point, i) => {
    if (!i || point.time - points[i - 1].time > LONGEST_GAP) runs.push([]);
    runs.at(-1).push(point);
  });
  return runs;
}

// The scale is logarithmic, so that one slow second does not flatten the rest.
function drawLatency(svg, view, priority, format) {
  const points = view.points.filter((point) => point[priority].p50 !== null);
  if (!points.length) {
    frame(svg, view, [[0, ""], [1, ""]]);
    shape(svg, "text", { x: "55%", y: "48%", "text-anchor": "middle" }, "No requests");
    return;
  }
  const least = Math.min(...points.map((point) => point[priority].p50));
  const most = Math.max(...points.map((point) => point[priority].p99));
  const marks = logMarks(least, most);
  const share = (value) => Math.log(value / marks[0]) / Math.log(marks.at(-1) / marks[0]);
  const at = frame(svg, view, marks.map((mark) => [share(mark), format(mark)]));
  const runs = unbroken(points);
  for (const figure of ["p50", "p99"]) {
    const place = (point) => at(point.time, share(point[priority][figure]));
    const lines = runs.filter((run) => run.length > 1).map((run) => `M${run.map(place).join("L")}`);
    const dots = runs.filter((run) => run.length === 1).map(([point]) => `M${place(point)}h0`);
    if (lines.length) shape(svg, "path", { class: figure, d: lines.join("") });
    if (dots.length) shape(svg, "path", { class: `${figure} dots`, d: dots.join("") });
  }
}

// At least two round values that enclose the range.
function logMarks(least, most) {
  const factors = most / least > 30 ? [1] : [1, 2, 5];
  const all = [];
  for (let power = -4; power <= 9; power++) all.push(...factors.map((each) => each * 10 ** power));
  return all.slice(all.findLastIndex((mark) => mark < least), all.findIndex((mark) => mark > most) + 1);
}

// Offline work is stacked on online work.
function drawLoad(svg, view, lane) {
  const at = frame(svg, view, [[0, "0%"], [0.5, "50%"], [1, "100%"]]);
  const runs = unbroken(view.points.filter((point) => lane in point.load));
  const online = (point) => point.load[lane][0];
  const both = (point) => online(point) + point.load[lane][1];
  for (const [priority, low, high] of [["online", () => 0, online], ["offline", online, both]]) {
    const edge = (run, height) => run.map((point) => at(point.time, height(point)));
    const areas = runs.map((run) => `M${[...edge(run, high), ...edge(run, low).reverse()].join("L")}Z`);
    shape(svg, "path", { class: `share ${priority}`, d: areas.join("") });
  }
}
