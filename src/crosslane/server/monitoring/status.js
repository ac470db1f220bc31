// Polls status.json and shows it. Names may hold anything, so all text goes in as text.

const PERIOD = 1000; // ms
const PATIENCE = 5000;
const PRIORITIES = { online: "Online", offline: "Offline" };
const STATES = { loading: "Loading", ready: "Ready", degraded: "Degraded", unreachable: "Unreachable" };

const find = (selector, within = document) => within.querySelector(selector);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const whole = new Intl.NumberFormat("en").format;
const percent = (share) => `${Math.round(100 * share)}%`;

let latest = null; // the last report
let points = [];

function latency(ms) {
  if (ms === null) return "–";
  return ms < 999.5 ? `${Number(ms.toPrecision(3))} ms` : `${Number((ms / 1000).toPrecision(3))} s`;
}

function age(seconds) {
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children); // a string becomes a text node
  return node;
}

// Only on a change, or a screen reader would repeat it and a selection would be lost.
function say(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function showState(state, notice) {
  document.body.dataset.state = state;
  document.title = state === "ready" ? "crosslane" : `${STATES[state]} · crosslane`;
  say(find("#state"), STATES[state]);
  say(find("#notice"), notice);
  find("#notice").hidden = !notice;
}

function noticeOf({ state, lanes }) {
  if (state === "loading") return "The models are loading. Until they are ready, requests get 503.";
  const down = lanes.filter((lane) => lane.problem !== null);
  return down.map((lane) => `${lane.name} is out of use: ${lane.problem}`).join("\n");
}

function showPriority(priority, view) {
  const card = find(`#${priority}`);
  const recent = latest.recent[priority];
  for (const [figure, format] of Object.entries({ p50: latency, p99: latency, requests: compact, tokens: compact })) {
    say(find(`[data-figure=${figure}]`, card), format(recent[figure]));
  }
  const failed = recent.failed ? ` · ${compact(recent.failed)} a second refused, failed or given up` : "";
  say(find("p", card), `${whole(latest.in_progress[priority])} in progress${failed}`);
  drawLatency(find("svg", card), view, priority, latency);
}

function showLanes(view) {
  const cards = find("#lanes");
  if (cards.children.length !== latest.lanes.length) {
    cards.replaceChildren(...latest.lanes.map(() => find("#lane").content.cloneNode(true)));
  }
  latest.lanes.forEach(({ name, problem, suspensions }, i) => {
    const card = cards.children[i];
    const loads = points.slice(-10).map((point) => point.load[name]).filter(Boolean);
    Object.entries(PRIORITIES).forEach(([priority, label], which) => {
      const mean = loads.reduce((sum, load) => sum + load[which] / loads.length, 0);
      say(find(`.key.${priority}`, card), `${label} ${percent(mean)}`);
    });
    card.classList.toggle("down", problem !== null);
    say(find("h2", card), `${name} load`);
    say(find("p", card), problem === null ? `Suspensions of offline work: ${whole(suspensions)}` : "Out of use");
    find("svg", card).setAttribute("aria-label", `Online and offline load on ${name} over time`);
    drawLoad(find("svg", card), view, name);
  });
}

// A cell takes the class of its column's heading.
function showTable(name, rows) {
  const table = find(`#${name}`);
  const headings = table.tHead.rows[0].cells;
  const row = (cells) => element("tr", "", ...cells.map((cell, i) => element("td", headings[i].className, cell)));
  const body = element("tbody", "", ...rows.map(row));
  if (!body.isEqualNode(table.tBodies[0])) table.tBodies[0].replaceWith(body);
  table.hidden = !rows.length;
  find(`#no-${name}`).hidden = rows.length > 0;
}

function progress({ stage, priority, tokens, tokens_done, generated }) {
  if (stage === "generating") return element("span", "quiet", `${whole(generated)} generated`);
  if (stage !== "running" || !tokens) return element("span", "quiet", stage);
  const bar = Object.assign(element("progress", priority), { max: tokens, value: tokens_done });
  return element("div", "meter", bar, element("span", "quiet", percent(bar.position)));
}

function show() {
  const { time, started, span, jobs, job_count, models } = latest;
  // A young server's charts start at a minute, and widen.
  const end = points.at(-1)?.time ?? time;
  const shown = Math.min(span, 60 * Math.max(1, Math.ceil((end - (points[0]?.time ?? end)) / 60)));
  const view = { end, span: shown, points };
  say(find("#uptime"), `Up ${age(time - started)}`);
  for (const priority in PRIORITIES) showPriority(priority, view);
  showLanes(view);
  say(find("#job-count"), job_count > jobs.length ? `The oldest ${jobs.length} of ${whole(job_count)}` : "");
  showTable("jobs", jobs.map((job) => [
    job.model || "–", job.route, job.priority, whole(job.inputs), whole(job.tokens), progress(job), age(job.seconds),
  ]));
  showTable("models", models.map((model) => [
    model.name, model.lanes.join("\n"), whole(model.tokens), whole(model.queued_tokens),
  ]));
}

async function fetchReport() {
  // The document's own address may hold a password, which fetch would refuse.
  const url = new URL("status.json", location.origin + location.pathname);
  url.searchParams.set("since", points.at(-1)?.time ?? 0);
  const options = { cache: "no-store", signal: AbortSignal.timeout(PATIENCE) };
  const reply = await fetch(url, options).catch(() => null);
  if (!reply?.ok) throw new Error(reply ? `The server answers with ${reply.status}.` : "The server does not answer.");
  return reply.json().catch(() => Promise.reject(new Error("The server's answer cannot be read.")));
}

function accept(report) {
  if (report.started !== latest?.started) points = [];
  latest = report;
  points.push(...report.history);
  points = points.filter((point) => point.time > points.at(-1).time - report.span);
  showState(report.state, noticeOf(report));
  show();
}

function miss(error) {
  const stale = latest ? ` These figures are from ${new Date(1000 * latest.time).toLocaleTimeString()}.` : "";
  showState("unreachable", error.message + stale);
}

async function poll() {
  try {
    if (!document.hidden || !latest) await fetchReport().then(accept, miss);
  } finally {
    setTimeout(poll, PERIOD);
  }
}

for (const [priority, label] of Object.entries(PRIORITIES)) {
  const card = find(`#${priority}`);
  card.append(find("#priority").content.cloneNode(true));
  say(find("h2", card), `${label} latency`);
  find("svg", card).setAttribute("aria-label", `${label} p50 and p99 over time`);
}
showTable("jobs", []);
showTable("models", []);
addEventListener("resize", () => latest && show());
poll();
