// The models, their roles, and what is amiss: calls not served, requests that wait, and engines that are down.

const WAITS_FOR = {
  cache: "room in a cache",
  compute: "a worker to prefill it",
  worker: "a worker, having lost one",
  answer: "its worker's answer",
  tokens: "its worker's next tokens",
};

const modelColumn = { title: "Model", width: 170, cell: (each) => modelName(each.model) };
const tenantColumn = { title: "Tenant", width: 150, cell: (each) => named(each.tenant || NONE) };

const needed = (workers, states, purpose = "") =>
  flagged(`${decimal(workers)}${purpose}`, workers > (states?.serving ?? 0) && "warning");

function decodersNeeded({ workers_needed: need, role_states: roles }) {
  return needed(need.workers, roles.decode, need.workers > 1 && need.for_cache > need.for_compute ? ", for cache" : "");
}

function neededBy(model) {
  const prefill = model.workers_needed.prefill_workers;
  if (model.state === "retired") return NONE;
  if (prefill === null) return wrapped(decodersNeeded(model));
  return el("span.wraps", el("div", "decode ", decodersNeeded(model)), el("div", "prefill ", needed(prefill, model.role_states.prefill)));
}

function workersOf({ role_states: roles }) {
  if (!roles.prefill) return wrapped(listed(roles.decode) || "none");
  return el("span.wraps", ...["decode", "prefill"].map((role) => el("div", `${role}: ${listed(roles[role]) || "none"}`)));
}

function workingSetOf({ working_tokens: working, cache_tokens: capacity }) {
  if (!capacity) return working ? `${compact(working)} tokens` : NONE;
  return gauge({ plain: working }, capacity, `${compact(working)} of ${compact(capacity)}`);
}

const modelTable = new Table("models", {
  key: (model) => model.name,
  whenEmpty: "No model is served.",
  columns: [
    { title: "Model", width: 190, wide: true, cell: (m) => button("button.link", modelName(m.name), () => showWorkersOf(m.name)) },
    { title: "State", width: 88, cell: (m) => pill(m.state === "unavailable" ? "down" : m.state) },
    { title: "Workers", width: 180, wide: true, cell: workersOf },
    { title: "Workers needed", width: 140, cell: neededBy },
    { title: "Working set, tokens", width: 162, wide: true, cell: workingSetOf },
    numberColumn("Hit rate", 74, (m) => hitRateOf(m.last_minute)),
    numberColumn("Open", 58, (m) => count(m.running)),
    numberColumn("Waiting", 64, (m) => count(m.waiting + m.waiting_in_workers)),
    numberColumn("Served", 68, (m) => count(m.calls.success)),
    numberColumn("Failed", 72, (m) => flagged(count(m.calls.error), m.calls.error && "failure")),
    numberColumn("Refused", 66, (m) => count(m.calls.rejected)),
  ],
});

const splitTable = new Table("splits", {
  key: (model) => model.name,
  columns: [
    { title: "Model", width: 190, cell: (m) => modelName(m.name) },
    { title: "Split", width: 170, wide: true, cell: ({ last_minute: { split, unsplit } }) =>
      gauge({ plain: split }, split + sum(unsplit), `${count(split)} of ${count(split + sum(unsplit))}`) },
    numberColumn("Attempts failed", 120, ({ last_minute: { failed_splits: failed } }) => flagged(count(failed), failed && "warning")),
    { title: "Why the others were not split", width: 560, wide: true, cell: (m) => wrapped(listed(m.last_minute.unsplit) || NONE) },
  ],
});

const answerOf = ({ status, code }) =>
  wrapped(flagged(`${status} ${code.replaceAll("_", " ")}`, status < 500 ? "warning" : "failure"));

const unservedTable = new Table("unserved", {
  key: (each) => JSON.stringify([each.model, each.tenant, each.status, each.code]),
  columns: [
    { title: "Answer", width: 200, wide: true, cell: answerOf },
    numberColumn("Requests", 72, (each) => count(each.count)),
    { ...modelColumn, cell: (each) => (each.model ? modelName(each.model) : wrapped(each.unknown_models.join(", ") || NONE)) },
    tenantColumn,
    { title: "Why", width: 310, wide: "whole", cell: (each) => wrapped(each.meaning) },
    { title: "The latest", width: 250, wide: "whole", cell: (each) => requestLink(each.example) },
  ],
});

const waitingTable = new Table("waiting", {
  key: (each) => JSON.stringify([each.model, each.tenant, each.priority, each.reason]),
  columns: [
    { title: "Waiting for", width: 200, wide: true, cell: (each) => wrapped(WAITS_FOR[each.reason]) },
    numberColumn("Requests", 72, (each) => count(each.count)),
    modelColumn,
    tenantColumn,
    { title: "Priority", width: 72, cell: (each) => each.priority },
    { title: "Oldest, open for", width: 116, cell: (each) => millis(each.longest_s && 1000 * each.longest_s) },
    { title: "The oldest", width: 250, wide: true, cell: (each) => requestLink(each.example) },
  ],
});

const downTable = new Table("down", {
  key: (each) => each.name,
  columns: [
    { title: "What", width: 330, wide: "whole", cell: (each) => wrapped(each.name) },
    { title: "Why", width: 220, wide: "whole", cell: (each) => wrapped(each.reason) },
    { title: "Since", width: 170, wide: "whole", cell: (each) => (each.since ? dateAndClock(each.since) : "no longer listed") },
  ],
});
const MAX_DOWN_ROWS = 200;

function showFleet({ health, models, unserved, waiting, down, lost, failing_sources: failing }) {
  const isFailing = ({ name }) => health.problems.some((each) => each.model === name);
  const judged = models.map((model) => (isFailing(model) ? { ...model, state: "failing" } : model));
  modelTable.show(judged, { absent: (model) => ({ ...model, state: "gone" }) });
  splitTable.show(models.filter(({ role_states: roles, last_minute: minute }) => roles.prefill || minute.split));
  unservedTable.show(unserved, { absent: (each) => ({ ...each, count: 0 }) });
  waitingTable.show(waiting, { absent: (each) => ({ ...each, count: 0, longest_s: null }) });
  const missing = [
    ...failing.map((each) => ({ ...each, name: `Discovery from ${each.source}` })),
    ...down.map((each) => ({ ...each, name: each.pod ? `${each.pod} (${each.url})` : each.url })),
    ...lost.map((each) => ({ ...each, name: `Worker ${each.id} of ${each.model}`, reason: "it went silent" })),
  ];
  downTable.show(missing.slice(0, MAX_DOWN_ROWS), { absent: (each) => ({ ...each, since: null }), total: missing.length });
}
