// Numbers and times as text.

const NONE = "–";
const orNone = (format) => (value) => (value === null || value === undefined ? NONE : format(value));
const numberFormat = (options) => orNone(new Intl.NumberFormat("en-US", options).format);

const count = numberFormat({ maximumFractionDigits: 0 });
const decimal = numberFormat({ maximumFractionDigits: 3 });
const compact = numberFormat({ notation: "compact", maximumSignificantDigits: 3 });
const wholePercent = numberFormat({ style: "percent" });
const percent = numberFormat({ style: "percent", minimumFractionDigits: 1 });
const millis = orNone((ms) => (ms < 1000 ? `${+ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${+(ms / 1000).toFixed(1)} s`));

const timeFormat = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const dateFormat = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "medium" });
const clock = (unixSeconds) => timeFormat.format(1000 * unixSeconds);
const dateAndClock = (unixSeconds) => dateFormat.format(1000 * unixSeconds);

// An estimate is marked wherever it is shown.
const marked = (text, isEstimate) => (isEstimate && text !== NONE ? `≈${text}` : text);
const hitRateOf = (traffic) => marked(percent(traffic.hit_rate), traffic.estimated_share);

const counted = (size, noun) => `${count(size)} ${noun}${size === 1 ? "" : "s"}`;
const sum = (parts) => Object.values(parts).reduce((total, size) => total + size, 0);
const listed = (counts) =>
  Object.entries(counts).map(([state, size]) => `${count(size)} ${state.replaceAll("_", " ")}`).join(", ");
