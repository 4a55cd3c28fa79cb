// The Leaflet map: a circle at each coordinate, or a square for each cell.
import { createElement, getElement } from "dom.js";

const OUTLINE = { color: "#1c2733", fill: false, interactive: false, weight: 2.5 };

export class LocationMap {
  constructor(forecast, { onSelect, describeSeries }) {
    const { kind, coordinates, cells, edges } = forecast.layout;
    const isGeographic = kind === "map";
    this.map = L.map("map", {
      crs: isGeographic ? L.CRS.EPSG3857 : L.CRS.Simple,
      renderer: L.canvas({ tolerance: isGeographic ? 3 : 0 }),
      attributionControl: false, zoomSnap: 0, minZoom: 0, maxZoom: isGeographic ? 18 : 9,
    });
    this.points = isGeographic ? coordinates : cells.map((cell) => cell && [-cell[0], cell[1]]);
    this.createShape = isGeographic
      ? (point, style) => L.circleMarker(point, { radius: this.radius, ...style })
      : ([y, x], style) => L.rectangle([[y - 0.5, x - 0.5], [y + 0.5, x + 0.5]], style);
    const shown = forecast.locations.filter((series) => this.points[series]);
    const bounds = L.latLngBounds(shown.map((series) => this.points[series]));
    if (!isGeographic) bounds.extend([0.5, -0.5]).extend([bounds.getSouth() - 0.5, bounds.getEast() + 0.5]);
    const fitBounds = () => {
      this.map.fitBounds(bounds, { padding: [20, 20], maxZoom: 16, animate: false });
      this.isFitted = true;
    };
    fitBounds();
    this.map.on("movestart", () => (this.isFitted = false)); // a resize keeps the viewer's own position
    const initialZoom = this.map.getZoom();
    const initialRadius = Math.min(8, Math.max(2.2, this.map.getSize().x / 7 / Math.sqrt(shown.length)));
    this.radius = initialRadius;
    if (isGeographic) {
      const lines = edges.map((edge) => edge.map((series) => coordinates[series]));
      L.polyline(lines, { color: "#c3ccd6", weight: 3, interactive: false }).addTo(this.map);
      L.control.scale({ imperial: false }).addTo(this.map);
      this.map.on("zoomend", () => {
        this.radius = Math.min(8, Math.max(2, initialRadius * 1.3 ** (this.map.getZoom() - initialZoom)));
        for (const shape of this.shapes.values()) shape.setRadius(this.radius);
        this.outlines.eachLayer((outline) => outline.setRadius(this.radius + 3));
      });
    }
    const style = { color: "#1c2733", opacity: isGeographic ? 0.55 : 0.15, weight: shown.length > 2000 ? 0.3 : 0.8, fillOpacity: 1 };
    this.shapes = new Map(shown.map((series) => [series, this.createShape(this.points[series], { ...style, series })]));
    L.featureGroup([...this.shapes.values()])
      .bindTooltip((shape) => createElement("span", {}, describeSeries(shape.options.series)), { sticky: true })
      .on("click", (event) => onSelect(event.propagatedFrom.options.series))
      .addTo(this.map);
    this.outlines = L.layerGroup().addTo(this.map);
    if (isGeographic && forecast.tiles) {
      const credit = createElement("span", {}, forecast.tiles.credit ?? "").innerHTML; // escaped
      L.control.attribution({ prefix: false }).addTo(this.map);
      this.streets = L.tileLayer(forecast.tiles.url, { attribution: credit });
    }
    this.resizeObserver = new ResizeObserver(() => {
      this.map.invalidateSize();
      if (this.isFitted) fitBounds();
    });
    this.resizeObserver.observe(this.map.getContainer());
    getElement("streets-label").hidden = !this.streets;
  }

  showStreets(isShown) {
    if (this.streets) this.map[isShown ? "addLayer" : "removeLayer"](this.streets);
  }

  // Where shapes overlap, those that `isProminent` selects are on top.
  setColours(getColour, isProminent) {
    for (const [series, shape] of this.shapes) {
      shape.setStyle({ fillColor: getColour(series) });
      if (isProminent(series)) shape.bringToFront();
    }
    this.outlines.eachLayer((outline) => outline.bringToFront());
  }

  outlineSeries(seriesList, shouldPan) {
    const points = seriesList.map((series) => this.points[series]).filter(Boolean);
    const style = { ...OUTLINE, radius: this.radius + 3, weight: points.length > 1 ? 1 : OUTLINE.weight };
    this.outlines.clearLayers();
    for (const point of points) this.outlines.addLayer(this.createShape(point, style));
    const isVisible = points.some((point) => this.map.getBounds().contains(point));
    if (shouldPan && points.length && !isVisible) this.map.panTo(points[0]);
  }

  remove() {
    this.resizeObserver.disconnect();
    this.map.remove();
  }
}
