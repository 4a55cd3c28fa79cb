"""The live page, from the state of the service."""

from stforecast.reports.forecast_view import ForecastData, encode_view
from stforecast.serving.forecasts import KNOT_COLUMNS
from stforecast.serving.service import ForecastService, LiveState

NOTICES = {
    "store": "The current model cannot be loaded, so an earlier one may be in use.",
    "source": "Some readings cannot be read, so the forecast may be out of date.",
    "forecast": "The latest update failed, so the forecast may be out of date.",
}


def list_notices(health: dict) -> tuple[str, ...]:
    """Return the page's warnings for a result of `get_health`."""
    notices = [text for name, text in NOTICES.items() if not health[name]["ok"]]
    return (*notices, *["No recent readings have arrived."] * health["stale"])


def encode_live_view(service: ForecastService, state: LiveState, notices: tuple[str, ...]) -> bytes:
    forecast = state.forecast
    data = ForecastData(
        name=service.config.name,
        forecast=forecast.table.drop_columns(KNOT_COLUMNS),
        panel=forecast.model.annotate_panel(state.panel, service.config.data.retired or ()),
        alerts=state.alerts,
        accuracy=service.accuracy,
        display=service.display,
        notices=notices,
        zone=service.config.data.timezone,
    )
    return encode_view(data)
