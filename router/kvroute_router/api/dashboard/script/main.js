// Asks the router for its overview once a second, and hands it to each part of the page.

const POLL_MS = 1000;
let lastAsked = 0;

function showHeader(overview) {
  const router = overview.processes > 1 ? `of ${overview.processes} processes` : overview.router;
  fill($("identity"), `Router ${router}, namespace ${overview.namespace}. Counts are of the last minute.`);
  $("policy").hidden = overview.policy === null;
  fill($("policy"), `Policy: ${overview.policy}`);
}

function show(overview, requests = overview.requests) {
  const isFirst = document.querySelector("main").hidden;
  document.querySelector("main").hidden = false;
  servedModels = overview.models.map((model) => model.name);
  keepingPlace(() => {
    showCharts(overview);
    showHeader(overview);
    showProblems(overview.health);
    showTiles(overview);
    showFleet(overview);
    showTenants(overview);
    showWorkers(overview);
    showRequests(overview, requests);
  });
  refreshDialog?.(overview);
  // Last, so that a page which could not be drawn does not pass for live.
  Object.assign(live, { overview, updatedAt: Date.now(), failure: null });
  if (isFirst) followLink();
}

function showFailure(error) {
  const hadKey = sessionStorage.getItem("key") !== null;
  live.failure = [error.status === 403 ? "Locked" : "Not live", describeError(error)];
  if (error.status === 401 || (error.status === 403 && hadKey)) {
    sessionStorage.removeItem("key");
    Object.assign(live, { overview: null, failure: ["Locked", hadKey ? "That is not an admin key." : "Give an admin key."] });
    $("dialog").close();
    document.querySelector("main").hidden = true;
    $("login").hidden = false;
    $("key").focus();
  }
}

async function refresh() {
  const number = ++lastAsked;
  const both = Promise.all([call(`admin/overview?${workerParameters()}`), call(`admin/requests?${requestParameters()}`)]);
  const [answer] = await Promise.allSettled([both]);
  // An answer to an earlier question must not replace that to a later one.
  if (number !== lastAsked) return;
  if (answer.value) show(answer.value[0], answer.value[1].requests);
  else showFailure(answer.reason);
  showTopLine();
}

function setPaused(paused) {
  live.paused = paused;
  fill($("pause"), paused ? "Resume" : "Pause");
  // What is on its way is not shown either.
  lastAsked++;
  if (!paused) refresh();
  showTopLine();
}

async function poll() {
  try {
    if (!live.paused && !document.hidden && $("login").hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  // A header cannot carry other characters, and no key has them.
  sessionStorage.setItem("key", $("key").value.trim().replace(/[^!-~]/g, "?") || "?");
  $("key").value = "";
  $("login").hidden = true;
  refresh();
};
$("pause").onclick = () => setPaused(!live.paused);
$("policy").onclick = () => openPolicy(live.overview);
document.addEventListener("visibilitychange", showTopLine);
setInterval(showTopLine, POLL_MS / 2);
poll();
