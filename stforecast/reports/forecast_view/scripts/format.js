// Numbers, durations and times as text. A time is ISO 8601 in the data's zone, and stays in it.
const DAY_FORMAT = new Intl.DateTimeFormat("en-GB", {
  weekday: "short", day: "numeric", month: "short", timeZone: "UTC",
});
const DURATION_UNITS = [["day", 86400], ["hour", 3600], ["minute", 60], ["second", 1]];

// Milliseconds since 1970 on the local clock.
export const parseLocalTime = (time) => Date.parse(`${time.slice(0, 19)}Z`);
// Milliseconds since 1970 in UTC. `utcOffsetSeconds` applies to a time without its own offset.
export const parseInstant = (time, { timezone, utcOffsetSeconds }) =>
  timezone ? Date.parse(time) : parseLocalTime(time) - 1000 * (utcOffsetSeconds ?? 0);
export const formatDay = (time) => DAY_FORMAT.format(parseLocalTime(time)).replace(",", "");
export const formatClock = (time) => time.slice(11, 16);
export const formatTime = (time) => `${formatDay(time)}, ${formatClock(time)}`;
export const formatCount = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function formatNumber(value) {
  if (!Number.isFinite(value)) return "–";
  const options = Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 };
  return value.toLocaleString("en", options);
}

export const formatDifference = (value) => `${value < 0 ? "−" : "+"}${formatNumber(Math.abs(value))}`;

export function formatChange(change) {
  if (Number.isNaN(change)) return "–";
  if (!Number.isFinite(change)) return change > 0 ? "above 0" : "below 0";
  const percent = Math.round(100 * change);
  return `${percent > 0 ? "+" : percent < 0 ? "−" : ""}${Math.abs(percent).toLocaleString("en")}%`;
}

// Uses the largest unit that divides `seconds`.
export function formatDuration(seconds) {
  const [unit, size] = DURATION_UNITS.find(([, size]) => seconds % size === 0);
  return formatCount(seconds / size, unit);
}

// Rounds down, to the largest unit that fits twice.
export function formatAge(seconds) {
  const [unit, size] = DURATION_UNITS.find(([, size]) => seconds >= 2 * size) ?? ["second", 1];
  return formatCount(Math.floor(seconds / size), unit);
}
