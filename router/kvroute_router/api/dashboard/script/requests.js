// The requests that ended last.

function outcomeOf({ outcome, status, migrations }) {
  if (outcome === "error") return status && status < 500 ? "refused" : "failed";
  if (outcome === "cancelled") return "left";
  return migrations.length ? "moved" : "served";
}

function cachedShare(request) {
  if (!request.misses) return NONE;
  const tokens = tokensOf(request);
  return gauge(tokens, request.prompt_tokens, percent(tokens.cached / (request.prompt_tokens || 1)));
}

function mainCause({ error, misses }) {
  if (error || !misses) return error ?? NONE;
  const [cause, size] = Object.entries(misses).reduce((most, each) => (each[1] > most[1] ? each : most));
  return `${count(size)} tokens ${cause}`;
}

const requestTable = new Table("requests", {
  key: (request) => `${request.id} ${request.time}`,
  whenEmpty: "No request has ended yet.",
  columns: [
    { title: "Request", width: 250, cell: (r) => requestLink(r.id) },
    { title: "Outcome", width: 92, cell: (r) => pill(outcomeOf(r)) },
    { title: "Error, or largest miss", width: 170, cell: mainCause },
    { title: "Arrived", width: 76, cell: (r) => clock(r.time) },
    { ...modelColumn, width: 140 },
    { title: "Worker", width: 130, cell: (r) => el("span.mono", String(r.worker ?? NONE)) },
    { title: "Cached", width: 122, cell: cachedShare },
    numberColumn("Prompt", 70, (r) => count(r.prompt_tokens || null)),
    numberColumn("First token", 84, (r) => millis(r.ttft_ms)),
    numberColumn("Output", 64, (r) => count(r.output_tokens)),
  ],
});
