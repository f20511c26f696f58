// The top line: the router's verdict, unless what is on the page is no longer live.

const STALE_AFTER_MS = 3500;

// `failure` is why the last refresh failed, as a verdict and a sentence.
const live = { overview: null, updatedAt: 0, paused: false, failure: null };

function topLine() {
  const { overview, updatedAt, paused, failure } = live;
  if (!overview) return failure ? ["failure", ...failure] : ["faint", "Connecting", ""];
  const ageMs = Date.now() - updatedAt;
  const age = `The values below are from ${clock(updatedAt / 1000)}, ${count(ageMs / 1000)} s ago.`;
  if (paused) return ["warning", "Paused", age];
  if (failure) return ["failure", failure[0], `${failure[1]} ${age}`];
  if (ageMs > STALE_AFTER_MS) return ["warning", "Not live", `Waiting for the router to answer. ${age}`];
  return null;
}

function showTopLine() {
  const outdated = topLine();
  const health = live.overview?.health;
  const [level, verdict, summary] = outdated ?? [health.level, health.verdict, health.summary];
  $("top").className = level;
  fill($("verdict"), verdict);
  fill($("summary"), summary);
  document.body.classList.toggle("outdated", outdated !== null);
  // A hidden tab is not refreshed, so it claims nothing.
  document.title = document.hidden ? "kvroute" : `${verdict} · kvroute`;
}

// The top line has room for one short problem.
const FITS_TOP_LINE_CHARS = 110;

function showProblems({ problems, summary, notices }) {
  fill($("notices"), ...notices.map((text) => el("li", text)));
  $("problems").hidden = problems.length < 2 && summary.length <= FITS_TOP_LINE_CHARS;
  fill($("problems"), ...problems.map((each) => el(`li.${each.level}`, each.text)));
}
