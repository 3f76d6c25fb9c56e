"""A task's log records, which go to the handlers of the driver."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

from slurmkit.pool.wire.messages import ForwardedRecord, LoggerSettings

_PLAIN = (str, int, float, bool, bytes, type(None))


def _describe(handler: logging.Handler) -> tuple[str, str]:
    return type(handler).__name__, getattr(handler, "baseFilename", "")


def logger_settings() -> dict[str, LoggerSettings]:
    """Read the settings of each logger that the driver has configured.

    If none has a handler, workers log by themselves.
    """
    found = {}
    for name, logger in [("", logging.root), *logging.root.manager.loggerDict.copy().items()]:
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers or not logger.propagate):
            has_handlers = any(not isinstance(handler, logging.NullHandler) for handler in logger.handlers)
            found[name] = LoggerSettings(logger.level, logger.propagate, has_handlers)
    return found if any(settings.has_handlers for settings in found.values()) else {}


def handle(sent: ForwardedRecord) -> None:
    """Give a worker's record to the driver's handlers."""
    record = logging.makeLogRecord(sent.fields)
    source = logging.getLogger(record.name)
    if source.isEnabledFor(record.levelno) and source.filter(record):
        for handler in logging.getLogger(sent.logger).handlers:
            # A module that adds a handler as it is imported has done so in the worker too.
            if record.levelno >= handler.level and _describe(handler) not in sent.served:
                handler.handle(record)


def _plain(value: object) -> object:
    """The driver may lack the class of an `extra` field, and the agent must not load it."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return str(value)


class _Forwarder(logging.Handler):
    def __init__(self, logger: str, send: Callable[[ForwardedRecord], None]) -> None:
        super().__init__()
        self._logger, self._send, self._pid = logger, send, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() != self._pid:  # a task's fork has no channel, but its stderr reaches the driver
                logging.StreamHandler().emit(record)
                return
            self.format(record)  # which sets `message` and `exc_text`
            fields = {**vars(record), "msg": record.message, "args": None, "exc_info": None}
            served = [_describe(handler) for handler in logging.getLogger(self._logger).handlers]
            self._send(ForwardedRecord({name: _plain(value) for name, value in fields.items()}, self._logger, served))
        except Exception:
            self.handleError(record)


class LogForwarding:
    """In a worker: keeps its loggers like the driver's, with a forwarder wherever the driver has handlers."""

    def __init__(self, send: Callable[[ForwardedRecord], None]) -> None:
        self._send = send
        self._settings: dict[str, LoggerSettings] = {}
        self._forwarders: dict[str, _Forwarder] = {}

    def follow(self, settings: dict[str, LoggerSettings]) -> None:
        if settings == self._settings:
            return
        for name in settings.keys() | self._settings.keys():
            if settings.get(name) == self._settings.get(name):
                continue
            logger = logging.getLogger(name)
            unset = LoggerSettings(logging.NOTSET if name else logging.WARNING, propagate=True, has_handlers=False)
            level, logger.propagate, has_handlers = settings.get(name, unset)
            logger.setLevel(level)
            if name in self._forwarders:
                logger.removeHandler(self._forwarders.pop(name))
            if has_handlers:
                self._forwarders[name] = _Forwarder(name, self._send)
                logger.addHandler(self._forwarders[name])
        self._settings = settings
