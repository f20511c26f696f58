// The requests that the router keeps: the latest, the slowest, the failed or the uncached.

const requestQuery = { show: "recent", tenant: "", model: "", limit: 50 };
const WHEN_EMPTY = {
  failed: "None of the kept requests has failed.",
  uncached: "None of the kept requests has missed the cache.",
};

function outcomeOf({ outcome, status, migrations, shortfall }) {
  if (outcome === "error") return status && status < 500 ? "refused" : "failed";
  if (outcome === "cancelled") return shortfall === "gave_up" ? "gave_up" : "left";
  if (shortfall === "slow") return "slow";
  return migrations.length ? "moved" : "served";
}

function cachedShare(request) {
  if (!request.misses) return NONE;
  const tokens = tokensOf(request);
  const share = wholePercent(tokens.cached / (request.prompt_tokens || 1));
  return gauge(tokens, request.prompt_tokens, marked(share, request.estimated));
}

function mainCause({ error, misses }) {
  if (error || !misses) return wrapped(error?.replaceAll("_", " ") ?? NONE);
  const [cause, size] = Object.entries(misses).reduce((most, each) => (each[1] > most[1] ? each : most));
  return `${compact(size)} ${cause}`;
}

const requestTable = new Table("requests", {
  key: (request) => `${request.id} ${request.time}`,
  whenEmpty: "",
  columns: [
    { title: "Request", width: 128, wide: true, cell: (r) => requestLink(r.id) },
    { title: "Outcome", width: 94, cell: (r) => pill(outcomeOf(r)) },
    { title: "Error or miss", width: 124, cell: mainCause },
    { title: "Arrived", width: 72, cell: (r) => clock(r.time) },
    { ...tenantColumn, width: 96 },
    { ...modelColumn, width: 116 },
    { title: "Worker", width: 130, wide: true, cell: (r) => el("span.mono", String(r.worker ?? NONE)) },
    { title: "Cached", width: 102, cell: cachedShare },
    numberColumn("Prompt", 68, (r) => count(r.prompt_tokens || null)),
    numberColumn("Output", 58, (r) => count(r.output_tokens)),
    numberColumn("First token", 80, (r) => millis(r.ttft_ms)),
    numberColumn("Duration", 70, (r) => millis(r.duration_ms)),
  ],
});

const requestParameters = () => new URLSearchParams(requestQuery);

function listRequests(changes) {
  Object.assign(requestQuery, changes);
  requestTable.wantsOtherRows = true;
  for (const each of $("request-lists").children) each.ariaPressed = String(each.value === requestQuery.show);
  for (const name of ["tenant", "model"]) $(`request-${name}`).value = requestQuery[name];
  setPaused(false);
}

// For a link from elsewhere on the page.
function goToRequests(changes) {
  listRequests({ tenant: "", model: "", ...changes });
  lastUsedAt.clear();
  $("request-lists").querySelector("[aria-pressed=true]").focus({ preventScroll: true });
  requestTable.section.scrollIntoView({ block: "start" });
}

function showRequests({ models, tenants }, requests) {
  addChoices($("request-tenant"), tenants.map((each) => each.name));
  addChoices($("request-model"), [...models.map((each) => each.name), ...requests.map((each) => each.worker && each.model)]);
  $("request-tenant").hidden = $("request-tenant").length < 2;
  requestTable.whenEmpty = WHEN_EMPTY[requestQuery.show] ?? "No such request has ended yet.";
  requestTable.show(requests);
}

for (const each of $("request-lists").children) each.onclick = () => listRequests({ show: each.value });
for (const name of ["tenant", "model"]) $(`request-${name}`).onchange = ({ target }) => listRequests({ [name]: target.value });
for (const each of document.querySelectorAll("[data-list]")) each.onclick = () => goToRequests({ show: each.dataset.list });
