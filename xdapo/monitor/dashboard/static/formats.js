// Writes numbers and times for people.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const percent = (share) => (share == null ? null : `${(100 * share).toFixed(1)}%`);
const amount = (value) => (value == null ? null : compact.format(value));
const signed = (value, format) => `${value < 0 ? "-" : "+"}${format(Math.abs(value))}`;
const moment = (seconds, timeStyle = "short") => new Date(1000 * seconds).toLocaleString("en-GB", { dateStyle: "medium", timeStyle });

function duration(seconds) {
  if (seconds == null) return null;
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${(seconds / 86400).toFixed(1)} days`;
}
