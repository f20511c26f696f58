// The last minute in figures, and the last five in charts.

function showTiles(overview) {
  const { last_minute: minute, health, queued_for: queuedFor, worker_states: states } = overview;
  // Only what the router finds wrong gets a colour, and with it a mark.
  const tile = (name, label, figure, detail, topics) => {
    const level = health.problems.find((each) => topics.includes(each.topic))?.level;
    const node = el("div.card",
      el("div.dim", label), el(level ? `div.figure.toned.${level}` : "div.figure", figure), el("div.detail", detail));
    return Object.assign(node, { id: `tile-${name}` });
  };
  const missing = overview.down.length + overview.lost.length;
  const needed = sum(overview.models.map((each) => (each.state === "retired" ? 0 : Math.ceil(each.workers_needed.workers))));
  fill($("tiles"),
    tile("served", "Served", count(minute.served),
      `${count(overview.running_requests)} running now\n${counted(minute.cancelled, "client")} left`, []),
    tile("failed", "Failed (5xx)", count(minute.errors),
      `${counted(minute.unmovable, "stream")} could not be continued`, ["errors"]),
    tile("refused", "Refused (4xx)", count(minute.rejected), "bad requests, or a key over its limit", ["rejected"]),
    tile("moved", "Moved and served", count(minute.moved), `${counted(minute.continued, "stream")} continued`, []),
    tile("waiting", "Waiting now", count(overview.queued_requests),
      `${count(queuedFor.cache)} for cache room\n${count(queuedFor.compute)} for compute`, ["waiting"]),
    tile("ttft", "First token, median", millis(minute.ttft_p50_ms),
      `p99 ${millis(minute.ttft_p99_ms)}\nthen ${millis(minute.tpot_p50_ms)} a token`, ["ttft", "tpot"]),
    tile("hits", "Cache hit rate", percent(minute.hit_rate),
      minute.hit_rate !== null && `of ${percent(minute.possible_hit_rate)} possible`, ["hit_rate"]),
    tile("workers", "Workers serving", `${count(states.serving ?? 0)}/${count(overview.num_workers + missing)}`,
      `${count(needed)} needed\n${count(missing)} down or lost`, ["model", "workers", "capacity"]));
}

function showCharts({ series, last_minute: minute }) {
  const line = (name, tone, field) => ({ name, tone, value: (point) => point[field] });
  const rate = (name, tone, field) => {
    // A line that would lie at zero all along is left out, so that any line of failures is news.
    const isSeen = series.some((point) => point[field]);
    return { name, tone, value: (point) => (isSeen ? point[field] / point.seconds : null) };
  };
  drawChart("outcome-chart", series,
    [rate("served", "plain", "served"), rate("failed", "failure", "errors"), rate("refused", "warning", "rejected")], compact);
  drawChart("ttft-chart", series, [line("median", "plain", "ttft_p50_ms"), line("p99", "faint", "ttft_p99_ms")], millis);
  drawChart("hit-chart", series,
    [line("achieved", "plain", "hit_rate"), line("possible", "faint", "possible_hit_rate")], wholePercent, 1);
  const tokens = { cached: minute.cached_tokens, ...minute.misses };
  fill($("causes"), ...causesOf(tokens, (size, total) => percent(total ? size / total : null)));
}
