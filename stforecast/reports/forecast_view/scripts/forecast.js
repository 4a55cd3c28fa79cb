// The document of `encode_view`, decoded. A `time` is an index into `times`, and a `series` into `ids`.
import { parseInstant } from "format.js";

function decodeArray(text, ArrayType) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  return new ArrayType(bytes.buffer);
}

export class Forecast {
  channel = 0;

  constructor(view) {
    Object.assign(this, view);
    for (const [name, text] of Object.entries(view.arrays)) {
      this.arrays[name] = decodeArray(text, name === "source" ? Uint8Array : Float32Array);
    }
    this.names = new Map(Object.entries(view.names));
    this.groups = new Map(Object.entries(view.groups));
    this.seriesById = new Map(view.ids.map((id, series) => [id, series]));
    this.locations = [...view.ids.keys()].filter((series) => !this.groups.has(view.ids[series]));
    this.futureTimes = [...view.times.keys()].slice(view.pastCount);
    this.noun = view.layout.kind === "grid" ? "cell" : "sensor";
  }

  // Returns NaN where the array `name` has no value.
  getValue(name, time, series, channel = this.channel) {
    const row = name === "readings" || name === "usual" ? time : time - this.pastCount;
    return this.arrays[name][(row * this.ids.length + series) * this.channels.length + channel] ?? NaN;
  }

  getDifference(time, series) {
    return this.getValue("value", time, series) - this.getValue("usual", time, series);
  }

  getChange(time, series) {
    const difference = this.getDifference(time, series);
    return difference === 0 ? 0 : difference / Math.abs(this.getValue("usual", time, series));
  }

  getSource(time, series, channel = this.channel) {
    return this.sources[this.getValue("source", time, series, channel)];
  }

  getName(id) {
    return this.names.get(id) ?? id;
  }

  // Returns the `count` locations with the largest absolute difference from usual traffic.
  rankLocations(time, count) {
    const getSize = (series) => Math.abs(this.getDifference(time, series));
    const known = this.locations.filter((series) => getSize(series) >= 0);
    return known.sort((a, b) => getSize(b) - getSize(a)).slice(0, count);
  }

  // Returns the time that differs most from usual traffic. A past time is chosen only if all are.
  findNotableTime() {
    const remaining = this.futureTimes.filter((time) => parseInstant(this.times[time], this) >= Date.now());
    const times = remaining.length ? remaining : this.futureTimes;
    const sizes = times.map((time) =>
      this.locations.reduce((sum, series) => sum + (Math.abs(this.getDifference(time, series)) || 0), 0));
    return times[sizes.indexOf(Math.max(...sizes))];
  }
}
