"""Drops writes to database servers, where a script may clear the results of an earlier run as it starts."""

from __future__ import annotations

import functools
import re
import sys
import weakref
from typing import Any

from stepwatch.sandbox.patching import Function, wrap_on_import
from stepwatch.sandbox.sql import Session

_NO_OP = {"PostgreSQL": "SELECT WHERE false", "MySQL": "DO 0"}
_MYSQL_QUERIES = (
    ("pymysql.connections", "Connection.query"),
    ("MySQLdb.connections", "Connection.query"),
    ("mysql.connector.connection", "MySQLConnection.cmd_query"),
    ("mysql.connector.connection_cext", "CMySQLConnection.cmd_query"),
)
_MONGODB_WRITES = (
    *(f"Collection.{verb}_{count}" for verb in ("insert", "update", "delete") for count in ("one", "many")),
    *(f"Collection.find_one_and_{verb}" for verb in ("update", "replace", "delete")),
    *("Collection.replace_one", "Collection.bulk_write", "Collection.drop", "Collection.rename"),
)
_ASYNCPG_QUERIES = ("execute", "executemany", "fetch", "fetchval", "fetchrow", "fetchmany", "prepare")
_REDIS_READS = re.compile(
    r"[HM]?GET(ALL|RANGE|BIT)?|HMGET|(STR|[HLX])LEN|H?(EXISTS|KEYS)|HVALS|[HSZ]?SCAN|TYPE|P?TTL|DBSIZE|DUMP|RANDOMKEY"
    r"|[LXZ](REV)?RANGE(BYSCORE|BYLEX)?|LINDEX|[SZ](CARD|RANDMEMBER|INTER|UNION|DIFF)|SMEMBERS|SM?ISMEMBER|XREAD"
    r"|Z(COUNT|M?SCORE|(REV)?RANK)|JSON\.(M?GET|TYPE|OBJKEYS)|FT\.(SEARCH|INFO)|TS\.(GET|M?RANGE)"
    r"|PING|ECHO|TIME|INFO|SELECT|AUTH|HELLO|(UN)?WATCH|COMMAND|CLIENT SET\w+|CONFIG GET|CLUSTER (SLOTS|SHARDS|NODES)",
    re.IGNORECASE,
)
_sessions = weakref.WeakKeyDictionary[Any, Session]()


def install() -> None:
    for module, name in _MYSQL_QUERIES:
        wrap_on_import(module, name, _query_mysql)
    for cursor in ("Cursor", "AsyncCursor"):
        wrap_on_import("psycopg", f"{cursor}.execute", _query_postgresql)
        wrap_on_import("psycopg", f"{cursor}.executemany", _query_postgresql)
        wrap_on_import("psycopg", f"{cursor}.copy", _copy_postgresql)
    wrap_on_import("psycopg2", "connect", _connect_psycopg2)
    for name in _ASYNCPG_QUERIES:
        wrap_on_import("asyncpg.connection", f"Connection.{name}", _query_asyncpg)
    for name in ("copy_to_table", "copy_records_to_table"):
        wrap_on_import("asyncpg.connection", f"Connection.{name}", _copy_asyncpg)
    for module in ("redis.client", "redis.asyncio.client", "valkey.client", "valkey.asyncio.client"):
        for client in (module.partition(".")[0].title(), "Pipeline"):
            wrap_on_import(module, f"{client}.execute_command", _command_redis)
    for name in _MONGODB_WRITES:
        wrap_on_import("pymongo.collection", name, lambda *call: _say_dropped("MongoDB"))
    for name in ("database.Database.drop_collection", "MongoClient.drop_database"):
        wrap_on_import("pymongo", name, lambda *call: _say_dropped("MongoDB"))


def _may_send(server: str, connection: object, sql: str) -> bool:
    return _sessions.setdefault(connection, Session(server)).admits(sql)


def _text(query: Any, cursor: Any = None) -> str:
    if isinstance(query, (bytes, bytearray)):
        return query.decode(errors="replace")
    return query if isinstance(query, str) else query.as_string(cursor)


@functools.cache
def _say_dropped(server: str) -> None:
    # Not the statement, which may hold a secret.
    print(f"stepwatch: the script's writes to {server} are left out", file=sys.stderr)


def _query_mysql(real: Function, connection: Any, args: Any, kwargs: Any) -> Any:
    if _may_send("MySQL", connection, _text(args[0] if args else kwargs["query"])):
        return real(*args, **kwargs)
    _say_dropped("MySQL")
    return real(_NO_OP["MySQL"])


def _query_postgresql(real: Function, cursor: Any, args: Any, kwargs: Any) -> Any:
    query = args[0] if args else kwargs.get("query") or kwargs["sql"]
    if _may_send("PostgreSQL", cursor.connection, _text(query, cursor)):
        return real(*args, **kwargs)
    _say_dropped("PostgreSQL")
    return cursor.execute(_NO_OP["PostgreSQL"])


def _copy_postgresql(real: Function, cursor: Any, args: Any, kwargs: Any) -> Any:
    from unittest.mock import MagicMock

    if _may_send("PostgreSQL", cursor.connection, _text(args[0] if args else kwargs["statement"], cursor)):
        return real(*args, **kwargs)
    _say_dropped("PostgreSQL")
    # It takes any rows, in `with` and in `async with`.
    return MagicMock()


def _query_asyncpg(real: Function, connection: Any, args: Any, kwargs: Any) -> Any:
    if _may_send("PostgreSQL", connection, args[0] if args else kwargs.get("query") or kwargs["command"]):
        return real(*args, **kwargs)
    _say_dropped("PostgreSQL")
    return real(_NO_OP["PostgreSQL"], []) if real.__name__.endswith("many") else real(_NO_OP["PostgreSQL"])


async def _copy_asyncpg(*call: object) -> None:
    _say_dropped("PostgreSQL")


def _command_redis(real: Function, _: object, args: Any, kwargs: Any) -> Any:
    """Taking from a queue is a write too. A pipeline still gets one answer for each command."""
    if _REDIS_READS.fullmatch(_text(args[0])):
        return real(*args, **kwargs)
    _say_dropped("Redis")
    return real("GET", "stepwatch:nothing")


def _connect_psycopg2(real: Function, _: object, args: Any, kwargs: Any) -> Any:
    """Its classes are written in C, so subclasses take the place of a patch."""
    classes = sys.modules["psycopg2.extensions"]
    base: Any = kwargs.get("connection_factory") or classes.connection

    class Connection(base):  # type: ignore[misc]
        def cursor(self, name: str | None = None, cursor_factory: type | None = None, *args: Any, **kwargs: Any) -> Any:
            chosen = cursor_factory or type(super().cursor())
            # By keyword, which is all that the connections of psycopg2.extras allow.
            kwargs |= zip(("withhold", "scrollable"), args, strict=False)
            return super().cursor(name, cursor_factory=_reading(chosen), **kwargs)

    return real(*args, **kwargs | {"connection_factory": Connection})


@functools.cache
def _reading(cursor_class: type) -> type:
    import wrapt

    subclass = type(cursor_class.__name__, (cursor_class,), {"copy_from": lambda *a, **k: _say_dropped("PostgreSQL")})
    for name in ("execute", "executemany", "copy_expert"):
        wrapt.wrap_function_wrapper(subclass, name, _query_postgresql)
    return subclass
