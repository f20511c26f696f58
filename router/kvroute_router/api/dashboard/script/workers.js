// The workers. The router filters, sorts and pages them, so the page has the same work to do for any fleet.

const workerQuery = { model: "", search: "", sort: "state", descending: false, offset: 0 };
// The reader has asked for other rows, so the next ones replace even those that are held.
let wantsOtherRows = false;

const openWorkerById = (id) => openWorker(workerTable.rows.get(id).item);
const share = (blocks, capacity) =>
  capacity ? gauge({ plain: blocks }, capacity, wholePercent(blocks / capacity)) : NONE;

function actionOf({ id, state }) {
  const verb = state === "cordoned" ? "Release" : "Cordon";
  return state !== "gone" && button("button.action", `${verb}…`, () => openWorkerById(id), `${verb} worker ${id}`);
}

const workerTable = new Table("workers", {
  key: (worker) => worker.id,
  whenEmpty: "No worker to show.",
  onSort({ sort, isLargestFirst }) {
    changeQuery({ sort, descending: workerQuery.sort === sort ? !workerQuery.descending : Boolean(isLargestFirst) });
  },
  columns: [
    { title: "Worker", width: 138, sort: "id", cell: ({ id }) => button("button.link.mono", String(id), () => openWorkerById(id)) },
    { title: "State", width: 108, sort: "state", cell: (w) => pill(w.state) },
    { title: "Action", width: 90, cell: actionOf },
    { title: "Model", width: 150, sort: "model", cell: (w) => modelName(w.model) },
    { title: "Engine", width: 130, cell: (w) => named(w.pod ?? w.engine_url ?? engineOf(w)) },
    { title: "Index", width: 118, cell: (w) => pill(w.index) },
    ...[
      { title: "Pool in use", width: 104, sort: "pool", cell: (w) => share(w.blocks_in_use, w.num_blocks) },
      {
        title: "Working set", width: 104, sort: "working_set",
        cell: (w) => share(w.working_blocks, w.num_blocks && w.num_blocks + w.num_host_blocks),
      },
      numberColumn("Running", 76, (w) => count(w.running_requests), "running"),
      numberColumn("Waiting", 72, (w) => count(w.waiting_requests), "waiting"),
      numberColumn("Prefill due", 86, (w) => count(w.active_prefill_tokens), "prefill"),
    ].map((column) => ({ ...column, isLargestFirst: true })),
    numberColumn("Hit rate", 72, (w) => percent(w.hit_rate), "hit_rate"),
  ],
});

const workerParameters = () => new URLSearchParams({ ...workerQuery, keep: [...workerTable.rows.keys()].join() });

function changeQuery(changes) {
  Object.assign(workerQuery, { offset: 0 }, changes);
  wantsOtherRows = true;
  setPaused(false);
}

function showWorkersOf(model) {
  $("worker-model").value = model;
  changeQuery({ model });
  $("worker-model").focus();
  workerTable.section.scrollIntoView({ block: "nearest" });
}

function showModelChoices(models) {
  const known = new Set([...$("worker-model").options].map((option) => option.value));
  const added = models.filter((model) => !known.has(model.name));
  $("worker-model").append(...added.map(({ name }) => Object.assign(el("option", name), { value: name })));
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
  if (wantsOtherRows) {
    letGo(workerTable.section);
    workerTable.section.style.height = "";
    workerTable.box.scrollTop = 0;
  }
  const absent = (worker) => ({ ...worker, state: "gone" });
  workerTable.show(overview.workers, { others: overview.kept_workers, absent, force: wantsOtherRows });
  wantsOtherRows = false;
  workerTable.showSort(workerQuery.sort, workerQuery.descending);
  showModelChoices(overview.models);
  showPager(overview);
}

$("worker-model").onchange = ({ target }) => changeQuery({ model: target.value });
$("worker-search").oninput = ({ target }) => changeQuery({ search: target.value });
