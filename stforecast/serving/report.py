"""The technical chapters, which `stforecast report` writes on request.

It runs in another process, so that plotting holds neither the server's GIL nor its memory.
"""

import asyncio
import logging
import sys
import tempfile
from collections.abc import Hashable
from pathlib import Path

import anyio
from cachetools import TTLCache
from fastapi import HTTPException

from stforecast.serving.responses import EncodedBody
from stforecast.serving.service import ForecastService

logger = logging.getLogger(__name__)

CACHE_SECONDS = 60  # a change of the pointer or the model ends it sooner
TIMEOUT = 300  # seconds
COMMAND = [sys.executable, "-P", "-c", "from stforecast.cli.commands import app; app()", "report"]


class ReportCache:
    """For use on the event loop. One report is written at a time."""

    def __init__(self, service: ForecastService) -> None:
        self._service, self._lock = service, asyncio.Lock()
        self._results = TTLCache[Hashable, EncodedBody | str](1, CACHE_SECONDS)

    async def get_or_render(self) -> EncodedBody:
        """Return the report of the config's name. Raise HTTPException if that fails."""
        async with self._lock:
            model = self._service.model
            key = self._service.pointer_version, model and model.bundle.run_id
            if (result := self._results.get(key)) is None:
                try:
                    result = await self._run_command()
                except OSError as error:  # of the temporary directory, or of starting the process
                    result = f"`stforecast report` cannot be run: {error}"
                self._results[key] = result
        if isinstance(result, str):
            raise HTTPException(503, f"The report cannot be written. {result}")
        return result

    async def _run_command(self) -> EncodedBody | str:
        """Return the page, or else an error message."""
        name, output = self._service.config.name, self._service.store.root
        with tempfile.TemporaryDirectory() as directory, anyio.move_on_after(TIMEOUT):
            path = Path(directory, "report.html")
            arguments = [f"--name={name}", f"--to={path}", "--", output]
            process = await anyio.run_process([*COMMAND, *arguments], check=False)
            if process.returncode == 0:
                return EncodedBody.from_content(path.read_bytes())
            stderr = process.stderr.decode(errors="replace").strip()
            if process.returncode == 2:  # a UserError
                return stderr
            message = f"`stforecast report` exited with the code {process.returncode}."
            logger.warning(f"{message}\n{stderr}")
            return f"{message} See the server's log."
        return f"`stforecast report` did not finish within {TIMEOUT} s."
