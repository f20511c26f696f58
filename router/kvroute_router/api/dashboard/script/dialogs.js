// The one dialog, and the actions that it confirms. Each names its target.

// Brings the open dialog up to date. It is called with each overview.
let refreshDialog = null;

function openDialog(title, body, refresher = null) {
  $("dialog-title").textContent = title;
  $("dialog-body").replaceChildren(...body.filter(Boolean));
  refreshDialog = refresher;
  if (!$("dialog").open) {
    dialogOpener = document.activeElement.closest("td");
    $("dialog").showModal();
  }
}

function onDialogClosed() {
  // The event comes late, and by then the dialog may be in use again.
  if ($("dialog").open) return;
  // The button that opened it may have been replaced, as "Cordon" is by "Release".
  dialogOpener?.querySelector("button")?.focus({ preventScroll: true });
  dialogOpener = refreshDialog = null;
  history.replaceState(null, "", location.pathname + location.search);
}

// `request` gives the path and the body to post.
function actionButton(text, request) {
  const failure = Object.assign(el("p.toned.failure"), { role: "alert", hidden: true });
  const confirm = button("button.primary", text, async () => {
    try {
      await call(...request());
    } catch (error) {
      Object.assign(failure, { hidden: false, textContent: describeError(error) });
      return;
    }
    await refresh();
    if (confirm.isConnected) $("dialog").close();
  });
  return el("div", confirm, failure);
}

function openPolicy({ policy, policies }) {
  const choice = Object.assign(el("select", ...policies.map((each) => el("option", each))), { value: policy });
  const action = actionButton("", () => ["admin/policy", { policy: choice.value }]);
  choice.ariaLabel = "Policy";
  choice.onchange = () => fill(action.firstChild, `Switch every router to ${choice.value}`);
  choice.onchange();
  const lead = el("p.lead");
  const showPolicy = (overview) => fill(lead, `The policy is ${overview.policy}.`);
  const effect = "A switch reaches the routers that are running now. One that starts later uses its own --policy.";
  showPolicy({ policy });
  openDialog("Routing policy", [lead, el("p", effect), choice, action], showPolicy);
}

function lastWorkerWarning({ last_worker_of: names, role }) {
  if (!names.length) return null;
  const models = names.map((name) => `"${name}"`).join(", ");
  const text = role === "prefill"
    ? `This is the last prefill worker of ${models}. Without it no prompt is split, and a request that must be split gets 503.`
    : `This is the last worker that serves ${models}. Once it is cordoned, requests for that get 503.`;
  return Object.assign(el("p.callout.failure", text), { role: "alert" });
}

function aboutWorker(worker) {
  const tokens = (blocks) => blocks !== null && `${count(blocks * worker.block_size)} tokens`;
  return [
    facts({
      State: pill(worker.state),
      Index: indexOf(worker),
      Model: worker.model,
      Adapters: worker.adapters.join(", "),
      Engine: engineOf(worker),
      Address: worker.engine_url,
      Pod: worker.pod,
      Requests: `${count(worker.running_requests)} running, ${count(worker.waiting_requests)} waiting`,
      Pool: tokens(worker.num_blocks),
      "Host tier": tokens(worker.num_host_blocks || null),
      "Working set": tokens(worker.working_blocks),
      "Hit rate since it started": percent(worker.hit_rate),
      "Index repairs": count(worker.gaps + worker.digest_mismatches),
    }),
    worker.problem && el("p", `It is sidelined: ${worker.problem}.`),
    worker.index_reason && el("p", `${worker.index_reason} ${worker.index_remedy}`),
    worker.state !== "gone" && lastWorkerWarning(worker),
  ];
}

function openWorker(id) {
  const latest = () => workerTable.rows.get(id)?.item;
  const [worker, about] = [latest(), el("div")];
  // The action stays what it was when the dialog opened, so that a click does what its reader meant.
  const [verb, path, effect] = worker.state === "cordoned"
    ? ["Release", "release", "Once it is released, every router sends it requests again."]
    : ["Cordon", "cordon", "Once it is cordoned, no router chooses it. It finishes what it runs, and keeps its cache."];
  const name = worker.pod ?? worker.engine_url;
  const action = actionButton(`${verb} worker ${id}${name ? ` (${name})` : ""}`, () => [`admin/workers/${id}/${path}`, {}]);
  const showWorker = () => latest() && fill(about, ...aboutWorker(latest()));
  showWorker();
  openDialog(`Worker ${id}`, [about, el("p", effect), action], showWorker);
}

$("close").onclick = () => $("dialog").close();
$("dialog").onclose = onDialogClosed;
