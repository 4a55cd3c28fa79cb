// The sentences of the page.
import { NOTABLE_CHANGE } from "colours.js";
import { formatAge, formatChange, formatClock, formatCount, formatDay, formatDuration, formatNumber, formatTime, parseInstant } from "format.js";

const MAX_AGE_SECONDS = 36 * 3600;
const ALERT_LABELS = {
  invalid: "Impossible readings", spike: "Spike", stuck: "Stuck", level_shift: "Sudden change of level",
  missing: "No readings", unusual_traffic: "Unusual traffic",
};
const FALLBACK_LABELS = {
  historical_average: "its average for this weekday and time, because its readings are faulty or missing",
  model_with_averages: "the model's, with averages in place of missing earlier readings",
  model_without_covariates: "the model's, without some of the events or other inputs that it needs",
  last_week: "its reading a week earlier", last_day: "its reading a day earlier", last_value: "its latest reading",
  never_observed: "an extrapolation, because it has never reported at this time",
  group_with_fallbacks: "partly from members that have a fallback",
};
const isFallback = (source) => source && source !== "model" && source !== "group";
const formatVerb = (count, singular, plural) => (count === 1 ? singular : plural);

export function describeSpan({ start, end, timezone, intervalSeconds }) {
  const zone = timezone ? `${timezone.replaceAll("_", " ")} time` : "local time";
  const span = `${formatDay(start)} ${start.slice(0, 4)}, ${formatClock(start)} to ${formatTime(end)}`;
  return `Forecast for ${span} · intervals of ${formatDuration(intervalSeconds)} · ${zone}`;
}

// The hour that repeats when the clocks go back has its UTC offset.
export function describeTime({ times }, time) {
  const isRepeated = times.some((other, index) => index !== time && other.startsWith(times[time].slice(0, 19)));
  return formatTime(times[time]) + (isRepeated ? ` (UTC${times[time].slice(19)})` : "");
}

// Data without a time zone is compared with UTC, as in the server and in `stforecast status`.
export function describeStaleness(forecast) {
  const { start, end, intervalSeconds, utcOffsetSeconds } = forecast;
  const [age, ageOfEnd] = [start, end].map((time) => (Date.now() - parseInstant(time, forecast)) / 1000);
  const note = utcOffsetSeconds === null ? " The data has no time zone, so its times are compared with UTC." : "";
  if (ageOfEnd > 0) return `This forecast is out of date: it ended ${formatAge(ageOfEnd)} ago.${note}`;
  const isOld = age > Math.max(MAX_AGE_SECONDS, 2 * intervalSeconds);
  return isOld ? `This forecast is out of date: its latest readings are ${formatAge(age)} old.${note}` : "";
}

export function describeOutlook(forecast, time) {
  const { locations, noun } = forecast;
  const known = locations.filter((series) => !Number.isNaN(forecast.getChange(time, series)));
  if (!known.length) return "Usual traffic is not known for this time, because earlier weeks have no readings at it.";
  const sumValues = (name) => known.reduce((sum, series) => sum + forecast.getValue(name, time, series), 0);
  const percent = Math.round(100 * (sumValues("value") - sumValues("usual")) / Math.abs(sumValues("usual")));
  const direction = sumValues("value") > sumValues("usual") ? "above" : "below";
  const overall = !percent ? "as usual" : `${Number.isFinite(percent) ? `${Math.abs(percent)}% ` : ""}${direction} usual`;
  const subject = `the forecast of ${forecast.channels[forecast.channel].name}`;
  const [higher, lower] = [1, -1].map((sign) =>
    known.filter((series) => sign * forecast.getChange(time, series) >= NOTABLE_CHANGE).length);
  return `On ${describeTime(forecast, time)}, ${subject} is ${overall} overall. ` +
    `Of ${formatCount(known.length, noun)}, ${higher.toLocaleString("en")} ${formatVerb(higher, "is", "are")} ` +
    `at least ${100 * NOTABLE_CHANGE}% higher and ${lower.toLocaleString("en")} at least ${100 * NOTABLE_CHANGE}% lower.`;
}

export function describeMap(forecast, time) {
  const { layout, locations, noun } = forecast;
  const hiddenCount = layout.kind === "map" ? locations.filter((series) => !layout.coordinates[series]).length : 0;
  const fallbackCount = locations.filter((series) => isFallback(forecast.getSource(time, series))).length;
  return [
    layout.kind === "tiles" && "The sensors have no coordinates, so each is a square, in the order of the data.",
    hiddenCount && `${formatCount(hiddenCount, noun)} without coordinates can be found by search.`,
    fallbackCount && `${formatCount(fallbackCount, noun)} ${formatVerb(fallbackCount, "has", "have")} a fallback forecast.`,
  ].filter(Boolean).join(" ");
}

export function describeMethod({ stride, intervalSeconds, level }) {
  const sampling = ` This forecast is large, so the page and its downloads have one time in every ${formatDuration(stride * intervalSeconds)}; “stforecast forecast” exports all of them.`;
  return "Usual traffic is the median at the same weekday and time in up to four earlier weeks, without faulty readings. " +
    `The ${level}% range should contain ${level} of 100 readings.${stride > 1 ? sampling : ""}`;
}

export function describeSeries(forecast, series) {
  const id = forecast.ids[series];
  const { name, unit } = forecast.channels[forecast.channel];
  const group = forecast.groups.get(id);
  const subject = group
    ? `${group.method === "sum" ? "Total" : "Mean"} of ${formatCount(group.members.length, forecast.noun)}`
    : `${forecast.noun === "cell" ? "Cell" : "Sensor"}${forecast.getName(id) === id ? "" : ` ${id}`}`;
  return `${subject} · ${unit.includes(name) ? unit : name + (unit && ` in ${unit}`)}`;
}

export function describePoint(forecast, time, series) {
  const value = `${formatNumber(forecast.getValue("value", time, series))} ${forecast.channels[forecast.channel].unit}`;
  return `${forecast.getName(forecast.ids[series])}: ${value.trim()} (${formatChange(forecast.getChange(time, series))})`;
}

export function describeFallback(source) {
  return isFallback(source) ? `Fallback: this forecast is ${FALLBACK_LABELS[source] ?? source}.` : "";
}

export function describeAlert(forecast, { kind, location, channel, start, observed, expected }) {
  const suffix = channel && forecast.channels.length > 1 ? ` (${channel})` : "";
  const isCompared = kind === "unusual_traffic" && observed !== null;
  const comparison = location === null // the whole network's `observed` is a ratio
    ? `about ${formatNumber(Math.round(100 * observed))}% of usual`
    : `${formatNumber(observed)}, expected ${formatNumber(expected)}`;
  const values = isCompared ? `: ${comparison}` : "";
  return `${ALERT_LABELS[kind] ?? kind}${suffix} since ${formatTime(start)}${values}`;
}
