// One request's page. Its address ends in #request=ID, so it can be sent to someone else.

const LINK_PREFIX = "#request=";

const requestLink = (id) => (id ? button("button.link.mono", named(id), () => explain(id)) : NONE);

// The clipboard's own interface is missing on plain HTTP, which is how most routers are reached.
function copyId({ target }) {
  getSelection().selectAllChildren($("full-id"));
  target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
}

function candidatesOf(record) {
  const terms = Object.keys(record.candidates[0].terms);
  const titles = [
    "Cached tokens", "Requests", "Prefill due", "Active blocks",
    ...terms.map((term, at) => `${at ? "+\u00a0" : ""}${term}`), `=\u00a0cost, ${record.cost_unit}`,
  ];
  const rows = record.candidates.map((each) => {
    const isChosen = each.worker === record.chosen;
    const counts = [each.cached_tokens, each.requests, each.prefill_tokens, each.active_blocks].map(count);
    const costs = [...terms.map((term) => each.terms[term]), each.cost].map(decimal);
    return el(isChosen ? "tr.chosen" : "tr",
      labelledCell({ title: "Worker", wide: true }, el("span.mono", String(each.worker ?? NONE))),
      labelledCell({ title: "" }, isChosen ? el("span.pill.plain", "chosen") : each.busy && pill("busy")),
      ...[...counts, ...costs].map((text, at) => labelledCell({ title: titles[at], numeric: true }, text)));
  });
  const headings = el("tr", el("th", "Worker"), el("th"), ...titles.map((title) => el("th.number", title)));
  return [
    el("h3", `Candidates: ${rows.length} of ${record.num_candidates}, by the ${record.policy} policy`),
    el("div.scroll", el("table", el("thead", headings), el("tbody", ...rows))),
  ];
}

function promptOf(record) {
  const title = `${count(record.prompt_tokens)} prompt tokens${record.estimated ? ", by an estimate" : ""}`;
  return [el("h3", title), ...causesOf(tokensOf(record), (size) => marked(count(size), record.estimated))];
}

function explanationOf(record) {
  const againstPrediction = (format, actual, predicted) =>
    predicted !== null && `${format(actual)}, predicted ${format(predicted)}`;
  return [
    el("p.lead", record.why),
    el("p.copyable", Object.assign(el("span.mono", record.id), { id: "full-id" }), " ", button("button", "Copy id", copyId)),
    facts({
      Arrived: dateAndClock(record.time),
      Error: record.error,
      Model: record.model,
      Tenant: record.tenant,
      Priority: record.priority,
      Worker: record.worker !== null && String(record.worker),
      "Cached tokens": againstPrediction(count, record.cached_tokens, record.predicted_cached_tokens),
      "First token": againstPrediction(millis, record.ttft_ms, record.predicted_ttft_ms),
      "Output tokens": count(record.output_tokens),
      Queued: record.queue_ms !== null && millis(record.queue_ms),
      Duration: record.duration_ms === null ? "not ended" : millis(record.duration_ms),
      Trace: record.trace_id,
    }),
    ...record.notes.map((text) => el("p", text)),
    ...(record.misses ? promptOf(record) : []),
    ...(record.candidates.length ? candidatesOf(record) : []),
  ];
}

function explain(id) {
  const escaped = encodeURIComponent(id);
  let hasEnded = false;
  async function showRequest() {
    if (hasEnded) return;
    const [{ value: record, reason }] = await Promise.allSettled([call(`admin/requests/${escaped}`)]);
    // Meanwhile the dialog may have been closed or used for something else, or a later answer may have come.
    if (refreshDialog !== showRequest || hasEnded) return;
    hasEnded = Boolean(record) && record.duration_ms !== null;
    fill($("dialog-body"), ...(record ? explanationOf(record) : [el("p.lead", describeError(reason))]));
  }
  history.replaceState(null, "", LINK_PREFIX + escaped);
  openDialog("Request", [el("p.lead", `Looking for ${id}…`)], showRequest);
  showRequest();
}

function followLink() {
  const id = new URLSearchParams(location.hash.slice(1)).get("request");
  if (id) explain(id);
}

$("lookup").onsubmit = (event) => {
  event.preventDefault();
  explain($("request-id").value.trim());
};
addEventListener("hashchange", followLink);
