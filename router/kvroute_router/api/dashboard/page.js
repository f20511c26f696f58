"use strict";

// Whatever comes from the router goes into the page as text nodes, never as markup.

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const CAUSES = {
  cached: "not computed again",
  stale: "predicted, but not there",
  elsewhere: "cached on a worker we passed over",
  evicted: "cached once, and gone",
  new: "never seen before",
  tail: "the prompt's last block",
};
const REASONS = {
  cost: "its cost was higher",
  chance: "it lost a tie or a draw",
  busy: "it was over a busy threshold",
  kept_apart: "it has another tokenizer or chat template",
  role: "it has the other role",
  not_named: "the request named another worker",
  too_small: "the request does not fit it",
  tried: "it had already failed this request",
  tried_or_unreachable: "it had failed this request, or cannot send its blocks",
};
const TONES = { serving: "good", exact: "good", ok: "good", error: "bad", stalled: "bad", kept_apart: "bad" };

const $ = (id) => document.getElementById(id);
let paused = false;

function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.filter((child) => child !== null));
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const orDash = (format) => (value) => (value === null || value === undefined ? "–" : format(value));
const count = orDash((value) => Math.round(value).toLocaleString("en-US"));
const percent = orDash((share) => `${(100 * share).toFixed(1)}%`);
const decimal = orDash((value) => value.toLocaleString("en-US", { maximumFractionDigits: 3 }));
const millis = orDash((ms) => (ms < 1000 ? `${+ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${+(ms / 1000).toFixed(2)} s`));
const because = (reason) => REASONS[reason] ?? `it was ${reason}`;
const pill = (state) => el(`span.pill.${TONES[state] ?? "warn"}`, state.replaceAll("_", " "));
const number = (text) => el("td.number", text);
const workerId = (id) => el("td.mono", id === null ? "–" : String(id));
const name = (text) => Object.assign(el("td.name", text), { title: text });
const button = (spec, text, onclick) => Object.assign(el(spec, text), { type: "button", onclick });

// A heading that starts with # stands over numbers.
const headings = (...texts) =>
  el("tr", ...texts.map((text) => (text.startsWith("#") ? el("th.number", text.slice(1)) : el("th", text))));

function note(text) {
  return el("tr", Object.assign(el("td.note", text), { colSpan: 20 }));
}

function bar(spec, parts, total) {
  const node = el(spec);
  for (const [part, size] of Object.entries(parts)) {
    node.appendChild(el(`i.${part}`)).style.width = `${(100 * size) / (total || 1)}%`;
  }
  node.title = Object.entries(parts).map(([part, size]) => `${part} ${count(size)}`).join(", ");
  return node;
}

const sum = (parts) => Object.values(parts).reduce((total, size) => total + size, 0);
const tokensOf = (request) => ({ cached: request.prompt_tokens - sum(request.misses), ...request.misses });

function causes(tokens, format) {
  const total = sum(tokens);
  const rows = Object.entries(tokens).map(([cause, size]) =>
    el("tr", el(`td.key.${cause}`, cause), number(format(size, total)), el("td.note", CAUSES[cause] ?? "")));
  return [bar("div.bar.tall", tokens, total), el("table.legend", ...rows)];
}

function chart(id, series, lines, format, top) {
  const { clientWidth: width, clientHeight: height } = $(id);
  const [left, bottom] = [52, height - 18];
  const values = Object.values(lines).flatMap((field) => series.map((point) => point[field] ?? 0));
  const highest = Math.max(2, ...values);
  const magnitude = 10 ** Math.floor(Math.log10(highest));
  top ??= Math.ceil(highest / magnitude) * magnitude;
  const steps = Math.max(15, series.length - 1);
  const x = (at) => width - ((series.length - 1 - at) / steps) * (width - left);
  const y = (value) => bottom - (value / top) * (bottom - 6);
  const drawing = svg("svg", { width, height, role: "img", "aria-label": Object.values(lines).join(" and ") });
  for (const value of [0, top / 2, top]) {
    drawing.append(
      svg("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)));
  }
  drawing.append(
    svg("text", { x: left, y: height }, `${steps * (series[0]?.seconds ?? 2)} s ago`),
    svg("text", { x: width, y: height, "text-anchor": "end" }, "now"));
  for (const [tone, field] of Object.entries(lines)) {
    const has = (at) => (series[at]?.[field] ?? null) !== null;
    // "h0" draws a lone point as a dot.
    const moves = series.map((point, at) => (has(at) ? `${has(at - 1) ? "L" : "M"}${x(at)} ${y(point[field])}h0` : ""));
    drawing.append(svg("path", { class: tone, d: moves.join("") }));
  }
  $(id).replaceChildren(drawing);
}

function showTiles(overview) {
  const minute = overview.last_minute;
  const tile = (label, figure, detail, tone = "") =>
    el("div.card", el("div.dim", label), el(`div.figure${tone}`, figure), el("div.dim", detail));
  const rate = (amount) => amount / Math.max(1, minute.seconds);
  const [serving, exact] = [overview.worker_states.serving ?? 0, overview.index_states.exact ?? 0];
  $("tiles").replaceChildren(
    tile("Cache hit rate", percent(minute.hit_rate), `of ${percent(minute.possible_hit_rate)} possible`, ".good"),
    tile("Time to first token", millis(minute.ttft_p50_ms), `p99 ${millis(minute.ttft_p99_ms)}`),
    tile("Time per token", millis(minute.tpot_p50_ms), `${count(rate(minute.output_tokens))} tokens a second`),
    tile("Requests a second", rate(minute.requests).toFixed(1),
      `${count(overview.running_requests)} running, ${count(overview.queued_requests)} queued`),
    tile("Errors, last minute", count(minute.errors), `${count(minute.migrations)} moved between workers`,
      minute.errors ? ".bad" : ""),
    tile("Workers serving", `${serving} of ${overview.num_workers}`, `${exact} with an exact index`,
      serving && serving === overview.num_workers ? "" : ".warn"));
}

function workerRows(worker) {
  const inUse = Math.min(worker.blocks_in_use, worker.num_blocks);
  const cached = Math.max(0, Math.min(worker.indexed_blocks, worker.num_blocks) - inUse);
  const action = worker.state === "cordoned" ? "release" : "cordon";
  const row = el("tr",
    workerId(worker.id), name(worker.model),
    el("td.dim", [worker.engine, worker.role !== "agg" && worker.role, worker.engine_url, worker.pod].filter(Boolean).join(", ")),
    el("td", pill(worker.state)), el("td", pill(worker.index)),
    el("td", bar("div.bar", { "in-use": inUse, cached }, worker.num_blocks)),
    number(count(worker.num_blocks && worker.num_blocks * worker.block_size)), number(count(worker.running_requests)),
    number(count(worker.waiting_requests)), number(count(worker.active_prefill_tokens)),
    number(percent(worker.hit_rate)), number(count(worker.gaps + worker.digest_mismatches)),
    number(button("button", action, () => act(`admin/workers/${worker.id}/${action}`, {}))));
  return worker.index_reason ? [row, note(`${worker.index_reason} ${worker.index_remedy}`)] : [row];
}

function showWorkers({ workers, num_workers: total, down, failing_sources: failing }) {
  const since = (each) => `since ${new Date(1000 * each.since).toLocaleString()}: ${each.reason}.`;
  $("worker-note").replaceChildren(
    el("span.key.in-use", "in use"), el("span.key.cached", "cached"),
    el("span", workers.length < total ? `${workers.length} of ${count(total)}, those in trouble first` : ""));
  $("workers").replaceChildren(
    headings("Worker", "Model", "Engine", "State", "Index", "Pool", "#Pool tokens", "#Running", "#Waiting",
      "#Prefill due", "#Hit rate", "#Repairs", ""),
    ...failing.map((each) => note(`${each.source} has failed ${since(each)}`)),
    ...down.map((each) => note(`${each.url}${each.pod ? ` (Pod ${each.pod})` : ""} has been down ${since(each)}`)),
    ...(total ? workers.flatMap(workerRows) : [note("No worker has joined. `kvroute doctor` looks for the cause.")]));
}

function matchEnd({ match_end: end }) {
  if (end === null) return "–";
  if (end.message === null) return `token ${count(end.token)}`;
  const through = end.through_message > end.message ? `–${end.through_message}` : "";
  return `messages[${end.message}${through}] of ${end.num_messages}`;
}

function requestRow(request) {
  const tokens = request.misses && tokensOf(request);
  const row = el("tr",
    el("td.dim", new Date(1000 * request.time).toLocaleTimeString("en-GB")),
    el("td", button("button.link.mono", request.id.length > 18 ? `${request.id.slice(0, 12)}…` : request.id, null)),
    name(request.model), workerId(request.worker), number(count(request.prompt_tokens)),
    el("td", tokens && bar("div.bar", tokens, request.prompt_tokens)),
    number(percent(tokens && tokens.cached / request.prompt_tokens)), el("td.dim", matchEnd(request)),
    number(millis(request.ttft_ms)), number(count(request.output_tokens)), number(pill(request.outcome)));
  row.onclick = () => explain(request.id);
  return row;
}

// Rows that move under the pointer or the keyboard's focus cannot be chosen.
const inUse = (id, state) => $(id).matches(state) || $(id).querySelector(":focus-visible") !== null;

function show(overview, force) {
  document.querySelector("main").hidden = false;
  const [tone, health] = !overview.bus_connected ? ["bad", "no NATS"] : overview.ready ? ["good", "ready"] : ["warn", "not ready"];
  Object.assign($("health"), { className: `pill ${tone}`, textContent: health });
  $("identity").textContent = `router ${overview.router}, namespace ${overview.namespace}`;
  $("policy-label").hidden = overview.policy === null;
  if (!$("policy").length) $("policy").append(...overview.policies.map((policy) => el("option", policy)));
  if (force || document.activeElement !== $("policy")) $("policy").value = overview.policy;
  showTiles(overview);
  chart("hit-chart", overview.series, { possible: "possible_hit_rate", cached: "hit_rate" }, (share) => `${100 * share}%`, 1);
  chart("ttft-chart", overview.series, { slowest: "ttft_p99_ms", median: "ttft_p50_ms" }, millis);
  const tokens = { cached: overview.last_minute.cached_tokens, ...overview.last_minute.misses };
  $("causes").replaceChildren(...causes(tokens, (size, total) => percent(total ? size / total : null)));
  if (force || !inUse("workers", ":active")) showWorkers(overview);
  const held = inUse("requests", ":hover");
  $("request-note").textContent = held ? "held while you point at them" : "choose one to see why";
  if (held) return;
  $("requests").replaceChildren(
    headings("Time", "Request", "Model", "Worker", "#Prompt", "Its tokens", "#Cached", "Match ended at",
      "#First token", "#Output", ""),
    ...(overview.requests.length ? overview.requests.map(requestRow) : [note("No request has ended yet.")]));
}

function candidatesOf(record) {
  const terms = Object.keys(record.candidates[0].terms);
  const rows = record.candidates.map((each) => el(each.worker === record.chosen ? "tr.chosen" : "tr",
    workerId(each.worker), el("td", each.worker === record.chosen ? el("span.pill.new", "chosen") : each.busy ? pill("busy") : null),
    ...[each.cached_tokens, each.requests, each.prefill_tokens, each.active_blocks].map((value) => number(count(value))),
    ...terms.map((term) => el("td.number.dim", decimal(each.terms[term]))), number(decimal(each.cost))));
  return [
    el("h3", `Candidates: ${rows.length} of ${record.num_candidates}, by the ${record.policy} policy`),
    el("div.scroll", el("table",
      headings("Worker", "", "#Cached tokens", "#Requests", "#Prefill due", "#Active blocks",
        ...terms.map((term, at) => `#${at ? "+\u00a0" : ""}${term}`), `#= cost, ${record.cost_unit}`),
      ...rows)),
  ];
}

function findings(record) {
  const { elsewhere, match_end: end } = record;
  const unlisted = record.num_filtered - record.filtered.length;
  return [
    end?.message != null && `The prompt is new from token ${count(end.token)}, in ${matchEnd(record)}.`,
    elsewhere && `Worker ${elsewhere.worker} had ${count(elsewhere.cached_tokens)} tokens, but ${because(elsewhere.reason)}.`,
    record.pulled_from !== null && `The cached prefix was fetched from worker ${record.pulled_from}.`,
    record.estimated && "The worker gave no count to compare with, so these follow the prediction.",
    ...record.migrations.map((move) => `It left worker ${move.from_worker} (${move.reason}) after ${count(move.output_tokens)} tokens.`),
    ...record.filtered.map((each) => `Worker ${each.worker} was left out: ${because(each.reason)}.`),
    unlisted > 0 && `${count(unlisted)} more workers were left out.`,
  ].filter(Boolean).map((text) => el("p", text));
}

function explanationOf(record) {
  const facts = {
    Outcome: record.error ?? record.outcome,
    Model: record.model,
    Tenant: record.tenant,
    "Cached tokens": `${count(record.cached_tokens)}, predicted ${count(record.predicted_cached_tokens)}`,
    "First token": `${millis(record.ttft_ms)}, predicted ${millis(record.predicted_ttft_ms)}`,
    Queued: millis(record.queue_ms),
    Duration: millis(record.duration_ms),
    Trace: record.trace_id,
  };
  return [
    el("div.facts", ...Object.entries(facts).filter(([, value]) => value)
      .map(([label, value]) => el("div", el("div.dim", label), value))),
    el("h3", `${count(record.prompt_tokens)} prompt tokens`),
    ...(record.misses ? causes(tokensOf(record), count) : []),
    ...findings(record),
    ...(record.candidates.length ? candidatesOf(record) : []),
  ];
}

async function call(path, body) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: key ? { authorization: `Bearer ${key}` } : {},
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  const reply = await response.json();
  if (!response.ok) throw Object.assign(new Error(reply.error.message), { status: response.status });
  return reply;
}

async function explain(id) {
  const body = await call(`admin/requests/${encodeURIComponent(id)}`).then(explanationOf, (error) => [el("p", error.message)]);
  $("explanation-title").textContent = `Request ${id}`;
  $("explanation-body").replaceChildren(...body);
  if (!$("explanation").open) $("explanation").showModal();
}

async function act(path, body) {
  await call(path, body).catch((error) => alert(error.message));
  await refresh(true);
}

async function refresh(force) {
  let problem = "";
  try {
    show(await call("admin/overview"), force);
  } catch (error) {
    const hadKey = sessionStorage.getItem("key") !== null;
    problem = error.status ? error.message : `The router does not answer (${error.message}).`;
    Object.assign($("health"), { className: "pill bad", textContent: error.status ? "locked" : "unreachable" });
    if (error.status === 401 || (error.status === 403 && hadKey)) {
      sessionStorage.removeItem("key");
      problem = hadKey ? "That is not an admin key." : "";
      document.querySelector("main").hidden = true;
      $("login").hidden = false;
      $("key").focus();
    }
  }
  document.querySelector("main").classList.toggle("outdated", problem !== "");
  Object.assign($("problem"), { textContent: problem, hidden: !problem });
}

async function poll() {
  if (!paused && !document.hidden && $("login").hidden) await refresh(false);
  setTimeout(poll, POLL_MS);
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  // A header cannot carry other characters, and no key has them.
  sessionStorage.setItem("key", $("key").value.trim().replace(/[^!-~]/g, "?") || "?");
  $("key").value = "";
  $("login").hidden = true;
  refresh(true);
};
$("lookup").onsubmit = (event) => {
  event.preventDefault();
  explain($("request-id").value.trim());
};
$("policy").onchange = ({ target: { value: policy } }) =>
  confirm(`Switch every router to the ${policy} policy?`) ? act("admin/policy", { policy }) : refresh(true);
$("pause").onclick = () => {
  paused = !paused;
  Object.assign($("pause"), { textContent: paused ? "Resume" : "Pause", ariaPressed: String(paused) });
};
$("close").onclick = () => $("explanation").close();
poll();
