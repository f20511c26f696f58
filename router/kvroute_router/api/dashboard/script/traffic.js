// The last minute in figures, and the last five in charts.

function aboutFirstToken({ ttft_p99_ms: p99, tpot_p50_ms: pace }) {
  if (p99 === null) return "none was seen";
  return `p99 ${millis(p99)}${pace === null ? "" : `, then ${millis(pace)} a token`}`;
}

function aboutHits({ last_minute: minute, health }) {
  if (minute.hit_rate === null) return "";
  const isWasted = health.problems.some((each) => each.topic === "waste");
  const estimate = minute.estimated_share ? `\nan estimate for ${wholePercent(Math.max(0.01, minute.estimated_share))} of tokens` : "";
  return `of ${percent(minute.possible_hit_rate)} possible${isWasted ? " with these prompts" : ""}${estimate}`;
}

function aboutWorkers({ models, down, lost }) {
  const live = models.filter((each) => each.state !== "retired").map((each) => each.workers_needed);
  const needed = sum(live.map((each) => Math.ceil(each.workers) + Math.ceil(each.prefill_workers ?? 0)));
  return `${count(needed)} needed, ${count(down.length + lost.length)} down or lost`;
}

function showTiles(overview) {
  const { last_minute: minute, health, worker_states: states } = overview;
  // Only what the router finds wrong gets a colour, and with it a mark.
  const tile = (name, label, figure, detail, topics) => {
    const level = health.problems.find((each) => topics.includes(each.topic))?.level;
    const node = el(level ? `div.card.alarm.${level}` : "div.card",
      el("div.dim", label), el(level ? `div.figure.toned.${level}` : "div.figure", figure), el("div.detail", detail));
    return Object.assign(node, { id: `tile-${name}` });
  };
  const inRouter = overview.queued_requests + overview.between_workers;
  const known = overview.num_workers + overview.down.length + overview.lost.length;
  const [firstTopic, wholeTopic] = minute.ttft_p50_ms === null ? [[], ["slow"]] : [["slow"], []];
  fill($("tiles"),
    tile("served", "Served", count(minute.served),
      `${count(minute.slow)} slow, ${counted(minute.cancelled, "client")} left`, ["served"]),
    tile("failed", "Failed (5xx)", count(minute.errors),
      `${counted(minute.unmovable, "stream")} could not be continued`, ["errors"]),
    tile("gave-up", "Gave up", count(minute.gave_up),
      minute.left_early ? `and ${count(minute.left_early)} left at once` : "clients that waited too long",
      minute.gave_up + minute.left_early ? ["gave_up", "served"] : []),
    tile("refused", "Refused (4xx)", count(minute.rejected), "bad requests, or over a limit", ["rejected"]),
    tile("moved", "Moved and served", count(minute.moved), `${counted(minute.continued, "stream")} continued`, []),
    tile("waiting", "Waiting now", count(inRouter + overview.waiting_in_workers),
      `${count(inRouter)} in the router, ${count(overview.waiting_in_workers)} in workers`, ["waiting"]),
    tile("ttft", "First token, median", millis(minute.ttft_p50_ms),
      aboutFirstToken(minute), firstTopic),
    tile("duration", "Whole reply, median", millis(minute.duration_p50_ms),
      `${minute.duration_p99_ms === null ? "" : `p99 ${millis(minute.duration_p99_ms)}, `}${count(overview.running_requests)} open now`, wholeTopic),
    tile("hits", "Cache hit rate", hitRateOf(minute), aboutHits(overview), ["hit_rate", "waste"]),
    tile("workers", "Workers serving", `${count(states.serving ?? 0)}/${count(known)}`, aboutWorkers(overview),
      ["model", "workers", "capacity"]));
}

function showCharts({ series, last_minute: minute }) {
  const line = (name, tone, field) => ({ name, tone, value: (point) => point[field] });
  const has = (field) => series.some((point) => point[field]);
  // A line that would lie at zero all along is left out, so that any line of failures is news.
  const rates = [["served", "plain", "served"], ["failed", "failure", "errors"], ["gave up", "elsewhere", "gave_up"], ["refused", "warning", "rejected"]]
    .filter(([, , field]) => field === "served" || has(field))
    .map(([name, tone, field]) => ({ name, tone, value: (point) => point[field] / point.seconds }));
  drawChart("outcome-chart", series, rates, compact);
  // An outside engine's unstreamed replies show no first token.
  const [time, title] = has("duration_p50_ms") && !has("ttft_p50_ms") ? ["duration", "Whole reply"] : ["ttft", "Time to first token"];
  fill($("latency-title"), title);
  drawChart("ttft-chart", series, [line("median", "plain", `${time}_p50_ms`), line("p99", "faint", `${time}_p99_ms`)], millis);
  const achieved = line(has("estimated_share") ? "estimated" : "achieved", "plain", "hit_rate");
  drawChart("hit-chart", series, [achieved, line("possible", "faint", "possible_hit_rate")], wholePercent, 1);
  const tokens = { cached: minute.cached_tokens, ...minute.misses };
  fill($("causes"), ...causesOf(tokens, (size, total) => marked(percent(total ? size / total : null), minute.estimated_share)));
}
