// Lines over the last five minutes, and the causes of misses. Dashes and words say all that the colours do.

const DASHES = ["", "6 5", "0 5", "9 4 0 4"];
const CAUSES = {
  cached: "reused",
  stale: "expected, but not there",
  elsewhere: "on another worker",
  unusable: "held, without its state",
  disabled: "prefix caching is off",
  evicted: "cached once, now gone",
  new: "never seen before",
  tail: "the prompt's last block",
};

function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return Math.ceil(value / magnitude) * magnitude;
}

// A line has a `name`, a `tone` and a `value`, which takes a point of the series and may give null.
function drawChart(id, series, lines, format, top) {
  const { clientWidth: width, clientHeight: height } = $(id);
  const [left, ceiling, floor] = [46, 24, height - 16];
  top ??= roundUp(Math.max(2, ...lines.flatMap((line) => series.map(line.value))));
  const steps = Math.max(15, series.length - 1);
  const x = (at) => (width - ((series.length - 1 - at) / steps) * (width - left)).toFixed(1);
  const y = (value) => floor - (value / top) * (floor - ceiling);
  const latest = lines.map((line) => `${line.name} ${series.length ? format(line.value(series.at(-1))) : NONE}`);
  const drawing = svg("svg", { width, height, role: "img", "aria-label": `Latest: ${latest.join(", ")}` });
  for (const value of [0, top / 2, top]) {
    drawing.append(
      svg("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)));
  }
  drawing.append(
    svg("text", { x: left, y: height }, `${steps * (series[0]?.seconds ?? 2)} s earlier`),
    svg("text", { x: width, y: height, "text-anchor": "end" }, clock(Date.now() / 1000)));
  let keyX = 1;
  lines.forEach((line, number) => {
    const values = series.map(line.value);
    const has = (at) => (values[at] ?? null) !== null;
    // "h0" draws a lone point as a dot.
    const moves = values.map((value, at) => (has(at) ? `${has(at - 1) ? "L" : "M"}${x(at)} ${y(value).toFixed(1)}h0` : ""));
    const look = { class: line.tone, "stroke-dasharray": DASHES[number] };
    drawing.append(
      svg("path", { ...look, d: `M${keyX} 5h14` }),
      svg("text", { x: keyX + 18, y: 9 }, line.name),
      svg("path", { ...look, d: moves.join("") }));
    keyX += 27 + 6.5 * line.name.length;
  });
  $(id).replaceChildren(drawing);
}

const tokensOf = (request) => ({ cached: request.prompt_tokens - sum(request.misses), ...request.misses });

// Most fleets never see these, so they are listed only when they occur.
const RARE_CAUSES = ["unusable", "disabled"];

function causesOf(tokens, format) {
  const total = sum(tokens);
  const rows = Object.entries(tokens).filter(([cause, size]) => size || !RARE_CAUSES.includes(cause)).map(([cause, size]) =>
    el("tr", el(`td.key.${cause}`, cause), el("td.number", format(size, total)), el("td.dim", CAUSES[cause])));
  return [bar("div.bar.tall", tokens, total), el("table.legend", ...rows)];
}
