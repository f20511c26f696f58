// Each tenant's last minute, and the prefill that its prompts waste.

const uncachedOf = (minute) => sum(minute.misses);
const ofMinute = (title, width, field, level) =>
  numberColumn(title, width, ({ last_minute: minute }) => flagged(count(minute[field]), minute[field] && level));

const tenantTable = new Table("tenants", {
  key: (tenant) => tenant.name,
  columns: [
    {
      title: "Tenant", width: 170, wide: true,
      cell: ({ name }) => button("button.link", named(name), () => goToRequests({ tenant: name }), `List the requests of ${name}`),
    },
    { title: "Share of prefill", width: 116, cell: (t) => gauge({ plain: t.share }, 1, wholePercent(t.share)) },
    numberColumn("Hit rate", 76, (t) => hitRateOf(t.last_minute)),
    numberColumn("Wasted tokens", 108, (t) => flagged(t.wasted ? compact(t.wasted) : NONE, t.wasted && "warning")),
    numberColumn("Open", 68, (t) => count(t.running)),
    numberColumn("Waiting", 68, (t) => count(t.waiting)),
    ofMinute("Served", 68, "served"),
    ofMinute("Slow", 68, "slow", "warning"),
    ofMinute("Gave up", 72, "gave_up", "warning"),
    ofMinute("Failed", 68, "errors", "failure"),
    ofMinute("Refused", 72, "rejected", "warning"),
    numberColumn("First token", 88, (t) => millis(t.last_minute.ttft_p50_ms)),
    numberColumn("Duration", 76, (t) => millis(t.last_minute.duration_p50_ms)),
  ],
});

const wasteTable = new Table("waste", {
  key: (each) => JSON.stringify([each.tenant, each.model, each.place, each.kind]),
  columns: [
    { ...tenantColumn, width: 120 },
    { ...modelColumn, width: 130 },
    { title: "Place", width: 110, cell: (each) => el("span.mono", each.place) },
    numberColumn("Tokens", 84, (each) => count(each.tokens)),
    { title: "Share of prefill", width: 116, cell: (each) => gauge({ warning: each.share }, 1, wholePercent(each.share)) },
    { title: "What to change", width: 450, wide: "whole", cell: (each) => wrapped(each.advice) },
    { title: "Example", width: 128, wide: true, cell: (each) => requestLink(each.example) },
  ],
});

function showTenants({ tenants, num_tenants: total, last_minute: minute, waste }) {
  const rows = tenants.map((tenant) => ({
    ...tenant,
    share: uncachedOf(tenant.last_minute) / (uncachedOf(minute) || 1),
    wasted: sum(waste.findings.map((each) => (each.tenant === tenant.name ? each.tokens : 0))),
  }));
  tenantTable.show(rows, { total });
  fill($("waste-window"), `last ${count(waste.window_s / 60)} minutes`);
  wasteTable.show(waste.findings);
}
