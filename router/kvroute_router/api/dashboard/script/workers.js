// The workers. The router filters, sorts and pages them, so the page has the same work to do for any fleet.

const workerQuery = { model: "", search: "", sort: "state", descending: false, offset: 0 };

const share = (blocks, capacity) =>
  capacity ? gauge({ plain: blocks }, capacity, wholePercent(blocks / capacity)) : NONE;

const engineOf = (worker) =>
  [worker.engine, worker.backend, worker.role !== "agg" && worker.role].filter(Boolean).join(", ");
const indexOf = (worker) => pill(worker.prefix_caching ? worker.index : "caching_off");

function whereIs(worker) {
  const place = worker.pod ?? worker.engine_url?.replace(/^https?:\/\//, "");
  if (!place) return wrapped(engineOf(worker));
  return wrapped(worker.role === "agg" ? place : `${place}, ${worker.role}`);
}

function actionOf({ id, state }) {
  const verb = state === "cordoned" ? "Release" : "Cordon";
  return state !== "gone" && button("button.action", `${verb}…`, () => openWorker(id), `${verb} worker ${id}`);
}

const workerTable = new Table("workers", {
  key: (worker) => worker.id,
  whenEmpty: "No worker to show.",
  onSort({ sort, isLargestFirst }) {
    changeQuery({ sort, descending: workerQuery.sort === sort ? !workerQuery.descending : Boolean(isLargestFirst) });
  },
  columns: [
    { title: "Worker", width: 130, wide: true, sort: "id", cell: ({ id }) => button("button.link.mono", String(id), () => openWorker(id)) },
    { title: "State", width: 104, sort: "state", cell: (w) => pill(w.state) },
    { title: "Action", width: 88, cell: actionOf },
    { ...modelColumn, width: 116, sort: "model" },
    { title: "Engine", width: 124, cell: whereIs },
    { title: "Index", width: 118, cell: indexOf },
    ...[
      { title: "Pool in use", width: 94, sort: "pool", cell: (w) => share(w.blocks_in_use, w.num_blocks) },
      {
        title: "Working set", width: 98, sort: "working_set",
        cell: (w) => share(w.working_blocks, w.num_blocks && w.num_blocks + w.num_host_blocks),
      },
      numberColumn("Running", 74, (w) => count(w.running_requests), "running"),
      numberColumn("Waiting", 70, (w) => count(w.waiting_requests), "waiting"),
      numberColumn("Prefill due", 86, (w) => count(w.active_prefill_tokens), "prefill"),
    ].map((column) => ({ ...column, isLargestFirst: true })),
    numberColumn("Hit rate", 72, (w) => percent(w.recent_hit_rate), "hit_rate"),
  ],
});

const workerParameters = () => new URLSearchParams({ ...workerQuery, keep: [...workerTable.rows.keys()].join() });

function changeQuery(changes) {
  Object.assign(workerQuery, { offset: 0 }, changes);
  workerTable.wantsOtherRows = true;
  setPaused(false);
}

function showWorkersOf(model) {
  $("worker-model").value = model;
  changeQuery({ model });
  $("worker-model").focus();
  workerTable.section.scrollIntoView({ block: "nearest" });
}

function showPager({ offset, workers, num_matching: matching, num_workers: total, page_size: size }) {
  const filtered = matching < total ? `, filtered from ${count(total)}` : "";
  const range = matching > size ? `${count(offset + 1)}–${count(offset + workers.length)} of ` : "";
  fill($("worker-range"), `${range}${counted(matching, "worker")}${filtered}`);
  for (const [id, next] of [["previous", offset - size], ["next", offset + size]]) {
    const exists = next >= 0 && next < matching;
    // A disabled button would lose the focus.
    Object.assign($(id), { ariaDisabled: String(!exists), onclick: () => exists && changeQuery({ offset: next }) });
  }
}

function showWorkers(overview) {
  const absent = (worker) => ({ ...worker, state: "gone" });
  workerTable.show(overview.workers, { others: overview.kept_workers, absent });
  workerTable.showSort(workerQuery.sort, workerQuery.descending);
  addChoices($("worker-model"), servedModels);
  showPager(overview);
}

$("worker-model").onchange = ({ target }) => changeQuery({ model: target.value });
$("worker-search").oninput = ({ target }) => changeQuery({ search: target.value });
