"""The `nightly` section of a config."""

import os
import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator, Field, SecretStr

from stforecast.errors import UserError
from stforecast.settings import Duration, Settings

WEBHOOK_VARIABLE = "STFORECAST_WEBHOOK"
WEBHOOK_PATTERN = re.compile(r"https?://[^\s/?#]+\S*")


def _parse_webhook(value: object) -> str | None:
    url = value.get_secret_value() if isinstance(value, SecretStr) else value
    if url in (None, ""):
        return None
    if not (isinstance(url, str) and WEBHOOK_PATTERN.fullmatch(url)):
        raise ValueError("must be an http:// or https:// URL")  # the value is a secret
    return url


def _parse_time(value: object) -> datetime | None:
    try:
        return None if value in (None, "now") else datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError(
            f"must be now or a timestamp such as 2024-03-01T02:00, not {value!r}"
        ) from None


class NightlySettings(Settings):
    as_of: Annotated[datetime | None, BeforeValidator(_parse_time)] = None  # overrides the clock
    max_age: Duration = timedelta(hours=36)  # of the latest reading
    min_share: float = Field(0.7, ge=0, le=1)  # of the usual reading count, in the last day

    history: Duration = timedelta(weeks=26)  # of input data that a nightly job uses
    validation: Duration = timedelta(days=2)
    gate: Duration = timedelta(days=1)

    warm_share: float = Field(0.05, gt=0, le=1)  # of a cold start's optimiser steps
    cold_after: Duration = timedelta(weeks=4)  # warm starts alone would eventually overfit
    keep: Duration = timedelta(weeks=2)  # retention of a night's checkpoint and snapshot

    # The URL contains a token, so it is excluded from every serialised config.
    webhook: Annotated[SecretStr | None, BeforeValidator(_parse_webhook)] = Field(
        None, exclude=True
    )

    @property
    def max_expired_age(self) -> timedelta:
        """The age limit of data whose whole forecast is past: a day, unless `max_age` is set."""
        return self.max_age if "max_age" in self.model_fields_set else timedelta(days=1)

    def get_webhook_url(self) -> str | None:
        """Return `webhook` if the config sets it, even to null, and else `$STFORECAST_WEBHOOK`.

        Raises:
            UserError: The environment variable is not an HTTP or HTTPS URL.
        """
        if "webhook" in self.model_fields_set:
            return self.webhook.get_secret_value() if self.webhook else None
        try:
            return _parse_webhook(os.environ.get(WEBHOOK_VARIABLE, "").strip())
        except ValueError as error:
            raise UserError(f"{WEBHOOK_VARIABLE} {error}.") from None

    def get_current_time(self) -> datetime:
        return self.as_of or datetime.now(UTC)
