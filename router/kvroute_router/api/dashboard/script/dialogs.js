// The one dialog, and the actions that it confirms. Each names its target.

function openDialog(title, ...body) {
  $("dialog-title").textContent = title;
  $("dialog-body").replaceChildren(...body.filter(Boolean));
  if (!$("dialog").open) {
    // The button that opened it may be replaced meanwhile, as "Cordon" is by "Release".
    const cell = document.activeElement.closest("td");
    $("dialog").onclose = () => cell?.querySelector("button")?.focus({ preventScroll: true });
    $("dialog").showModal();
  }
  holdLayout();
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
  const effect = "A switch reaches the routers that are running now. One that starts later uses its own --policy.";
  openDialog("Routing policy", el("p.lead", `The policy is ${policy}.`), el("p", effect), choice, action);
}

function openWorker(worker) {
  const [verb, path, effect] = worker.state === "cordoned"
    ? ["Release", "release", "Once it is released, every router sends it requests again."]
    : ["Cordon", "cordon", "Once it is cordoned, no router chooses it. It finishes what it runs, and keeps its cache."];
  const name = worker.pod ?? worker.engine_url;
  const tokens = (blocks) => blocks !== null && `${count(blocks * worker.block_size)} tokens`;
  openDialog(
    `Worker ${worker.id}`,
    facts({
      State: pill(worker.state),
      Index: pill(worker.index),
      Model: worker.model,
      Adapters: worker.adapters.join(", "),
      Engine: engineOf(worker),
      Address: worker.engine_url,
      Pod: worker.pod,
      Requests: `${count(worker.running_requests)} running, ${count(worker.waiting_requests)} waiting`,
      Pool: tokens(worker.num_blocks),
      "Host tier": tokens(worker.num_host_blocks || null),
      "Working set": tokens(worker.working_blocks),
      "Index repairs": count(worker.gaps + worker.digest_mismatches),
      "As of": clock(live.updatedAt / 1000),
    }),
    worker.problem && el("p", `It is sidelined: ${worker.problem}.`),
    worker.index_reason && el("p", `${worker.index_reason} ${worker.index_remedy}`),
    el("p", effect),
    actionButton(
      `${verb} worker ${worker.id}${name ? ` (${name})` : ""}`,
      () => [`admin/workers/${worker.id}/${path}`, {}]));
}

const engineOf = (worker) =>
  [worker.engine, worker.backend, worker.role !== "agg" && worker.role].filter(Boolean).join(", ");

$("close").onclick = () => $("dialog").close();
