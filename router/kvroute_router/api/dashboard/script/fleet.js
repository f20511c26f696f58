// The models, and what is amiss: calls not served, requests that wait, and engines that are down.

const WAITS_FOR = { cache: "room in a cache", compute: "a worker to prefill it" };

const flagged = (text, level) => (level ? el(`span.toned.${level}`, text) : text);
const modelColumn = { title: "Model", width: 170, cell: (each) => modelName(each.model) };

function neededBy({ workers_needed: needed, worker_states: states, state }) {
  if (state === "retired") return NONE;
  const text = `${decimal(needed.workers)}${needed.workers > 1 && needed.for_cache > needed.for_compute ? ", for cache" : ""}`;
  return flagged(text, needed.workers > (states.serving ?? 0) && "warning");
}

function workingSetOf({ working_tokens: working, cache_tokens: capacity }) {
  if (!capacity) return working ? `${compact(working)} tokens` : NONE;
  return gauge({ plain: working }, capacity, `${compact(working)} of ${compact(capacity)} tokens`);
}

const modelTable = new Table("models", {
  key: (model) => model.name,
  whenEmpty: "No model is served.",
  columns: [
    { title: "Model", width: 210, cell: (m) => button("button.link", modelName(m.name), () => showWorkersOf(m.name)) },
    { title: "State", width: 86, cell: (m) => pill(m.state === "unavailable" ? "down" : m.state) },
    { title: "Workers", width: 190, cell: (m) => named(listed(m.worker_states) || "none") },
    { title: "Workers needed", width: 130, cell: neededBy },
    { title: "Working set against the caches", width: 216, cell: workingSetOf },
    numberColumn("Running", 68, (m) => count(m.running)),
    numberColumn("Waiting", 68, (m) => count(m.waiting)),
    numberColumn("Served", 68, (m) => count(m.calls.success)),
    numberColumn("Failed", 76, (m) => flagged(count(m.calls.error), m.calls.error && "failure")),
    numberColumn("Refused", 68, (m) => count(m.calls.rejected)),
  ],
});

const answerOf = ({ status, code }) =>
  wrapped(flagged(`${status} ${code.replaceAll("_", " ")}`, status < 500 ? "warning" : "failure"));

const unservedTable = new Table("unserved", {
  key: (each) => JSON.stringify([each.model, each.status, each.code]),
  columns: [
    { title: "Answer", width: 190, cell: answerOf },
    numberColumn("Requests", 72, (each) => count(each.count)),
    modelColumn,
    { title: "Why", width: 340, cell: (each) => wrapped(each.meaning) },
    { title: "The latest", width: 260, cell: (each) => requestLink(each.example) },
  ],
});

const waitingTable = new Table("waiting", {
  key: (each) => JSON.stringify([each.model, each.tenant, each.priority, each.reason]),
  columns: [
    { title: "Waiting for", width: 190, cell: (each) => wrapped(WAITS_FOR[each.reason]) },
    numberColumn("Requests", 72, (each) => count(each.count)),
    modelColumn,
    { title: "Tenant", width: 240, cell: (each) => named(each.tenant || NONE) },
    { title: "Priority", width: 72, cell: (each) => each.priority },
    { title: "Longest wait", width: 100, cell: (each) => millis(each.longest_s && 1000 * each.longest_s) },
    { title: "The oldest", width: 260, cell: (each) => requestLink(each.example) },
  ],
});

const downTable = new Table("down", {
  key: (each) => each.name,
  columns: [
    { title: "What", width: 330, cell: (each) => wrapped(each.name) },
    { title: "Why", width: 220, cell: (each) => wrapped(each.reason) },
    { title: "Since", width: 170, cell: (each) => (each.since ? dateAndClock(each.since) : "no longer listed") },
  ],
});
const MAX_DOWN_ROWS = 200;

function showFleet({ models, unserved, waiting, down, lost, failing_sources: failing }) {
  modelTable.show(models, { absent: (model) => ({ ...model, state: "gone" }) });
  unservedTable.show(unserved, { absent: (each) => ({ ...each, count: 0 }) });
  waitingTable.show(waiting, { absent: (each) => ({ ...each, count: 0, longest_s: null }) });
  const missing = [
    ...failing.map((each) => ({ ...each, name: `Discovery from ${each.source}` })),
    ...down.map((each) => ({ ...each, name: each.pod ? `${each.pod} (${each.url})` : each.url })),
    ...lost.map((each) => ({ ...each, name: `Worker ${each.id} of ${each.model}`, reason: "it went silent" })),
  ];
  downTable.show(missing.slice(0, MAX_DOWN_ROWS), { absent: (each) => ({ ...each, since: null }) });
  if (missing.length > MAX_DOWN_ROWS) fill(downTable.remark, `The first ${MAX_DOWN_ROWS} of ${count(missing.length)}.`);
}
